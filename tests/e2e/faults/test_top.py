"""`top` and `blackbox` beside an engine that is running."""

import json

from click.testing import CliRunner

from e2e.faults.toy import Toy
from otel_llm_inference.cli import main

HELD = """
engine.add_request('patient\\x1b[2J', prompt_tokens=9, tenant='blue')
serve(['a', 'b'], at(12, lambda: pause('step')))
engine.finish_request('patient\\x1b[2J', reason='abort')
"""


def command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_it_shows_the_step_and_each_request_and_changes_nothing(tmp_path):
    with Toy(tmp_path, HELD) as run:
        run.reach("step")
        [engine] = run.wait_for(
            lambda: [it for it in json.loads(command("top", "--json", run.journals))["engines"] if it["step"] == 12],
            "top",
        )
        text, box = command("top", "--once", run.journals), command("blackbox", run.journals)
        run.release("step")
        run.finish()
    assert (engine["activity"], engine["running"], engine["waiting"], engine["pool"]["device"]["active"]) == (
        "step",
        2,
        1,
        8,
    )
    fields = "state", "output_tokens", "blocks", "tenant", "waiting_for"
    rows = [[each[field] for field in fields] for each in engine["requests"]]
    assert rows == [["waiting", 0, 0, "blue", "other"], *[["decode", 11, 4, None, None]] * 2]
    assert all(each["age_seconds"] > 0 for each in engine["requests"])
    assert ("blue" in text, "\x1b" in text) == (True, False)
    assert ("under way for" in box, "DID NOT END" in box) == (True, False)


def test_with_no_engine_it_says_so(tmp_path):
    assert command("top", "--once", tmp_path).startswith("No engine is running")
    assert json.loads(command("top", "--json", tmp_path))["engines"] == []
