"""The commands that the runbooks give, on the host of a stand-in engine that has had the trouble of each alert."""

import re
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from otel_llm_inference.report.analysis.finding import NAMES
from support.launching import CHECKOUT, Launch
from support.on_the_host import NOT_SAMPLED, Shell

pytestmark = pytest.mark.engine
HERE = Path(__file__).parent
_, *SECTIONS = re.split(r"^## ", (CHECKOUT / "docs/alerts.md").read_text(), flags=re.MULTILINE)
RUNBOOKS = dict(each.split("\n", 1) for each in SECTIONS)
COMMANDS = {alert: re.findall(r"^\d\. Run `otel-llm-inference (.+?)`", text, re.M) for alert, text in RUNBOOKS.items()}
SHOWN = {
    "CompileAfterWarmup": r"\[eager-fallback\] - f, in step 1",
    "HighTimeToFirstToken": r"delayed took .* TTFT",
    "PreemptionStorm": r"\[preemption\].* took 2 blocks from swapped",
    "KVCacheExhausted": r"KV blocks .* in use .* holder",
    "KVCacheLeak": r"\[leak\].* leaky",
    "KVLeasesExpiring": r"\[expired-lease\].* unread",
    "EngineSlowedDown": r"\[slow-step\]",
    "EngineStalled": r"\[stall\].* victim",
    "EngineCrashed": r"\[crash\].* victim",
    "HookBroken": r"\[incomplete-data\].* scripted.capture \(missing\)",
}


def said_by(shell, alerts):
    commands = [*{each for alert in alerts for each in COMMANDS[alert]}]
    with ThreadPoolExecutor() as pool:  # each waits for the reporter's next write
        said = dict(zip(commands, pool.map(lambda each: shell(*shlex.split(each)).said, commands), strict=True))
    return {alert: [said[each] for each in COMMANDS[alert]] for alert in alerts}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    host = tmp_path_factory.mktemp("host")
    shell = Shell(host / "blackbox")
    variables = NOT_SAMPLED | {
        "OTEL_LLM_INFERENCE_BLACKBOX_DIR": shell.blackbox,
        "OTEL_LLM_INFERENCE_JOURNAL_DIR": None,
    }
    doomed = variables | {"OTEL_LLM_INFERENCE_STALL_SECONDS": 1}
    with Launch(host, ["python", HERE / "scripted_crash.py"], variables=doomed) as run:
        run.journals = shell.blackbox
        run.finish(-signal.SIGKILL)
    found = said_by(shell, ["EngineStalled"])
    troubled = ["python", HERE / "scripted_events.py", "tiny", "holder", 0, "leaky"]
    with Launch(host, troubled, variables=variables) as run:
        run.wait_for(lambda: run.telemetry.spans("kv_cache.retained"), "the leak")
        return found | said_by(shell, RUNBOOKS.keys() - found.keys())


@pytest.mark.parametrize("alert", RUNBOOKS)
def test_a_runbook_starts_with_a_command_that_shows_the_trouble(said, alert):
    assert f"\n1. Run `otel-llm-inference {COMMANDS[alert][0]}`" in RUNBOOKS[alert]
    assert re.search(SHOWN[alert], said[alert][0])
    assert {*re.findall(r"The finding\s+`(.+?)`", RUNBOOKS[alert])} <= {*NAMES}


def test_a_crash_is_not_called_incomplete_for_a_prompt_of_unknown_length(said):
    assert "incomplete-data" not in said["EngineStalled"][0]
