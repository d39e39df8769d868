"""The journal's folder is read-only, full, tiny or someone else's."""

import os
import stat

import pytest

from e2e.faults.toy import Toy, on_a_disk

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("options", ["ro", "size=16k"])
def test_journals_move_to_the_temporary_folder(tmp_path, options):
    (temporary := tmp_path / "journals").mkdir()
    run = on_a_disk(tmp_path, options, "serve()", temporary)
    assert len(run.telemetry.spans("request")) == 3
    assert "Journals go to the temporary folder" in run.log[0]


def test_a_tiny_disk_that_then_fills_up(tmp_path):
    code = "import os; os.system('head -c 9M /dev/zero > disk/filler 2>/dev/null'); serve(); pause('end')"
    (tmp_path / "end.go").touch()
    run = on_a_disk(tmp_path, "size=400k", code, tmp_path)
    assert len(run.telemetry.spans("request")) == 3
    assert "only 256 KB" in run.log[0]


def test_with_no_room_anywhere_the_engine_runs_and_one_line_says_why(tmp_path):
    run = on_a_disk(tmp_path, "size=16k", "serve()", tmp_path / "disk")
    assert run.result
    assert sum("will send no telemetry" in line and "No space left" in line for line in run.log) == 1


def test_no_other_user_can_read_or_plant_a_journal(tmp_path):
    (planted := tmp_path / f"otel-llm-inference.{os.geteuid()}").mkdir()
    planted.chmod(0o777)
    variables = {"TMPDIR": tmp_path, "_OTEL_LLM_INFERENCE_LAUNCH": planted}
    variables |= dict.fromkeys(["OTEL_LLM_INFERENCE_JOURNAL_DIR", "OTEL_LLM_INFERENCE_BLACKBOX_DIR"])
    with Toy(
        tmp_path, "import os; os.umask(0); serve(); pause('end')", variables, ["sh", "-c", 'umask 0; exec "$@"', "sh"]
    ) as run:
        run.journals = tmp_path
        run.reach("end")
        [launch] = tmp_path.glob("otel-llm-inference-*")
        assert {stat.S_IMODE(path.stat().st_mode) for path in [launch, *launch.iterdir()]} == {0o600, 0o700}
        assert not list(planted.iterdir())
        run.release("end")
        assert len(run.finish(healthy=False).telemetry.spans("request")) == 3
    assert not list(planted.iterdir())
    assert run.telemetry.total("dropped") == run.telemetry.total("dropped", {"dropped.reason": "history"}) > 0
    assert any("Requests are missing" in line and "is not private" in line for line in run.warnings)
