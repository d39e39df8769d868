"""The relay, on a made-up checkout whose environments are all this one."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.launching import CHECKOUT

FOLDER = "tests/engines/vllm"
EXTENSION_IS_ON = "assert '_OTEL_LLM_INFERENCE_NO_EXTENSION' not in os.environ"
LAUNCHING = """
import sys
from pathlib import Path
QUIET = {}
def programs_of(name):
    with open("started", "a") as file:
        print(name, file=file)
    return Path(sys.executable).parent
"""
FILES = {
    "tests/support/launching.py": LAUNCHING,
    f"{FOLDER}/conftest.py": "import os\nwith open('loaded', 'a') as file: print(os.getpid(), file=file)",
    f"{FOLDER}/test_exact_counts.py": "def test_exact(): pass",
    f"{FOLDER}/test_steady_cost.py": "def test_steady(): pass",
    f"{FOLDER}/test_worker_steps.py": "",
    f"{FOLDER}/test_drafts.py": "",
    f"{FOLDER}/test_overrun.py": f"import os\ndef test_on(): {EXTENSION_IS_ON}",
    f"{FOLDER}/test_once.py": "import pytest\ndef test_skips(): pytest.skip('not today')\ndef test_passes(): pass",
}
ON = f"{FOLDER}/test_overrun.py::test_on"


@pytest.fixture
def run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in "pyproject.toml", "tests/engines/relay.py", "tests/engines/test_environments.py":
        shutil.copy(CHECKOUT / name, tmp_path / name)

    def run_pytest(*arguments):
        variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        command = [sys.executable, "-m", "pytest", "-rA", "--basetemp", tmp_path / "temporary", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        told = re.findall(rf"^(PASSED|FAILED|ERROR) ({FOLDER}/\S+::\S+)", result.stdout, re.MULTILINE)
        return result, {nodeid: outcome for outcome, nodeid in told}

    return run_pytest


@pytest.mark.parametrize("options", [[], ["--numprocesses", "2", "--dist", "loadfile"]], ids=["alone", "xdist"])
def test_each_test_has_its_own_name_outcome_and_text(run, tmp_path, options):
    result, outcomes = run(FOLDER, *options)
    failed = {nodeid for nodeid, outcome in outcomes.items() if outcome == "FAILED"}
    assert failed == {f"{ON}[no-extension]", f"{FOLDER}/test_once.py::test_skips"}
    assert (result.returncode, len(outcomes), outcomes[ON]) == (1, 8, "PASSED")
    for text in "2 failed, 8 passed", "not today", EXTENSION_IS_ON:
        assert text in result.stdout
    assert len((tmp_path / "loaded").read_text().split()) == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([f"{FOLDER}/test_overrun.py"], {ON, f"{ON}[no-extension]"}),
        ([f"{ON}[no-extension]"], {f"{ON}[no-extension]"}),
        ([f"{FOLDER}/test_once.py::test_passes"], {f"{FOLDER}/test_once.py::test_passes"}),
        (["-k", "overrun and not no-extension"], {ON}),
    ],
)
def test_a_selection_runs_just_that(run, arguments, expected):
    assert run(*arguments)[1].keys() == expected


@pytest.mark.parametrize("options", [[], ["-k", "overrun"]])
def test_the_fast_tier_starts_no_environment(run, tmp_path, options):
    assert run("-m", "not engine", *options)[0].returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert not {"started", "loaded"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("import absent", "No module named 'absent'"),
        ("import pytest\npytest.importorskip('absent')\ndef test_it(): pass", "could not import 'absent'"),
        ("import os\ndef test_it(): os._exit(0)", f"code 0 in {FOLDER}/test_once.py::test_it"),
        ("import os\ndef test_it(): os.kill(os.getpid(), 9)", f"code -9 in {FOLDER}/test_once.py::test_it"),
        ("import atexit, os\ndef test_it(): atexit.register(os._exit, 1)", "code 1"),
        ("", "code 5"),
    ],
)
def test_a_process_that_goes_wrong_fails(run, tmp_path, text, cause):
    (tmp_path / FOLDER / "test_once.py").write_text(text)
    result, _ = run(f"{FOLDER}/test_once.py")
    assert result.returncode == 1
    assert cause in result.stdout
