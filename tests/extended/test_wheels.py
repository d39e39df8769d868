"""The release wheels: built and tested as pyproject.toml tells cibuildwheel to, and used where there is no compiler.

The steps run on this host and not in cibuildwheel's container, so they need no Docker.
"""

import json
import platform
import re
import shutil
import sys
import tomllib
import zipfile

import pytest
from packaging.utils import parse_wheel_filename

from extended.installing import PROJECT, Environment, built_for, call
from support.launching import CHECKOUT, PROGRAMS
from support.recordings import spans

pytestmark = [pytest.mark.engine, pytest.mark.skipif(sys.platform != "linux", reason="the wheels are for Linux")]
RELEASE = tomllib.loads(PROJECT.read_text())["tool"]["cibuildwheel"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
IN_USE, NOT_IN_USE = "the C extension is in use", "The C extension is not in use"
# The toy engine serves three requests, and a profiler notes the functions of the extension that it calls.
PROFILED = """
called = set()
sys.setprofile(lambda frame, event, function: event == "c_call" and called.add(function))
serve()
sys.setprofile(None)
ours = [each.__qualname__ for each in called if "._speedups" in (each.__module__ or type(each.__self__).__module__)]
Path("called.json").write_text(json.dumps(ours))
"""


def abi_of(python):
    return f"cp{python.replace('.', '')}"


def only_programs_of(environment):
    """The variables of a host with no compiler: Python's build settings name one that is looked for on PATH."""
    return {"PATH": str(environment.programs), "CC": "cc"}


def with_pip(folder, python):
    environment = Environment(folder, python)
    environment.install("pip", "--requirements", PROJECT)
    return environment


def pip_install(environment, package, variables=None, check=True):
    command = environment.python, "-m", "pip", "install", "--no-cache-dir", package
    return call(*command, variables=only_programs_of(environment) | (variables or {}), check=check)


def doctors_words(environment):
    """It exits 1 here, since no engine is installed."""
    command = environment.programs / "otel-llm-inference", "doctor", "--offline"
    return call(*command, folder="/", variables=only_programs_of(environment), check=False).stdout


def record_the_toy(environment, folder):
    """Returns the names of the extension's functions that were called, and the number of requests recorded."""
    variables = only_programs_of(environment) | {"OTEL_LLM_INFERENCE_BLACKBOX_DIR": folder / "blackbox"}
    command = environment.programs / "otel-llm-inference", "run", "--out", "recording", "--"
    call(*command, "python", PROGRAMS / "toy_engine.py", PROFILED, folder=folder, variables=variables)
    names = [span["name"] for span in spans(folder / "recording")]
    return set(json.loads((folder / "called.json").read_text())), names.count("llm_inference.request")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("tools"), sys.executable)
    environment.install("auditwheel", "cibuildwheel", "patchelf")
    return environment


@pytest.fixture(scope="module", params=PYTHONS)
def python(request):
    return request.param


@pytest.fixture(scope="module")
def policy():
    return f"{RELEASE['linux'][f'manylinux-{platform.machine()}-image']}_{platform.machine()}"


@pytest.fixture(scope="module")
def wheel(python, policy, tools, tmp_path_factory):
    """auditwheel refuses the tag if the extension needs a newer glibc."""
    built = built_for(python, tmp_path_factory.mktemp("built"), RELEASE["environment"])
    folder = tmp_path_factory.mktemp("repaired")
    command = tools.programs / "auditwheel", "repair", "--plat", policy, "--wheel-dir", folder, built
    call(*command, variables=only_programs_of(tools))
    [repaired] = folder.glob("*.whl")
    return repaired


@pytest.fixture(scope="module")
def installed(python, wheel, tmp_path_factory):
    environment = with_pip(tmp_path_factory.mktemp("slim"), python)
    pip_install(environment, wheel)
    return environment


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_cibuildwheel_plans_a_wheel_for_each_python(machine, tools):
    options = "--print-build-identifiers", "--platform", "linux", "--archs", machine
    planned = call(tools.programs / "cibuildwheel", *options, folder=CHECKOUT).stdout.split()
    assert planned == [f"{abi_of(python)}-manylinux_{machine}" for python in PYTHONS]


def test_a_wheel_has_the_extension_for_its_python_and_no_other_library(python, policy, wheel):
    """The checkout holds the extensions of the editable installs, which must stay out."""
    abi = abi_of(python)
    assert f"{abi}-{abi}-{policy}" in map(str, parse_wheel_filename(wheel.name)[3])
    with zipfile.ZipFile(wheel) as archive:
        [library] = [name for name in archive.namelist() if re.search(r"\.so\b", name)]
    assert library.startswith(f"otel_llm_inference/native/_speedups.cpython-{abi.removeprefix('cp')}-")


def test_a_wheel_uses_the_extension_where_there_is_no_compiler(installed, tmp_path):
    assert IN_USE in doctors_words(installed)
    called, requests = record_the_toy(installed, tmp_path)
    assert "Ring.append" in called  # which writes each event to the journal
    assert requests == 3


def test_a_wheel_passes_the_tests_of_the_release(installed, tmp_path):
    installed.install(*RELEASE["test-requires"])
    for name in RELEASE["test-sources"]:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, tmp_path / name)
    script = " && ".join(['PATH="$1:$PATH"', *RELEASE["test-command"]])
    assert " skipped" not in call("sh", "-c", script, "sh", installed.programs, folder=tmp_path).stdout


def test_with_no_compiler_a_release_fails_and_any_other_build_falls_back(tmp_path):
    """This also shows that the tests above hide the compiler, and can tell the Python twins from the extension."""
    environment = with_pip(tmp_path / "slim", sys.executable)
    refused = pip_install(environment, CHECKOUT, RELEASE["environment"], check=False)
    assert refused.returncode
    assert "the C extension could not be built" in refused.stdout + refused.stderr
    assert not (environment.packages / "otel_llm_inference").exists()

    pip_install(environment, CHECKOUT)
    assert NOT_IN_USE in doctors_words(environment)
    assert record_the_toy(environment, tmp_path) == (set(), 3)
