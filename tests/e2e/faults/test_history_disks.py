"""The history's disk is full or hangs, or its folder is removed. That costs history, and nothing else."""

import os
import shutil
from contextlib import suppress

import pytest

from e2e.faults.toy import Toy, on_a_disk
from support.on_the_host import Shell, findings, ids, now

pytestmark = pytest.mark.engine
# Only the engine's own processes see this disk, so it copies the history out.
FILLS_THE_DISK = """
import os, shutil
from support.on_the_host import Shell
def wait_until(condition):
    while not condition(): time.sleep(0.05)
shell = Shell(Path('disk'))
serve(['before']); wait_until(shell.kept)
Path('disk/filler').write_bytes(bytes(40 << 20))
serve(['lost']); wait_until(lambda: 'Requests are missing' in Path('output.txt').read_text())
os.unlink('disk/filler')
serve(['after']); wait_until(lambda: shell.kept() == 2)
shutil.copytree('disk/history', 'blackbox/history')
"""


def test_a_full_disk_costs_the_requests_of_that_time_and_all_say_so(tmp_path, pytestconfig):
    variables = {"OTEL_LLM_INFERENCE_BLACKBOX_DIR": tmp_path / "disk", "PYTHONPATH": pytestconfig.rootpath / "tests"}
    run = on_a_disk(tmp_path, "size=100m", FILLS_THE_DISK, tmp_path, variables, healthy=False)
    assert [span["request.id"] for span in run.telemetry.spans("request")] == ["before", "lost", "after"]
    assert run.telemetry.total("dropped", {"dropped.reason": "history"}) >= 4
    [warning] = run.warnings
    assert "The disk is full" in warning
    report = Shell(run.blackbox).json("report")
    assert (ids(report), report["totals"]["requests"]) == (["after", "before"], 3)
    assert "could not be written" in findings(report)["incomplete-data"]["summary"]


def hang(run):
    """SQLite opens a journal that it finds, and opening a pipe waits for its other end."""
    run.wait_for(Shell(run.blackbox).kept, "the history")
    [(segment, *_)] = Shell(run.blackbox).segments
    pipe = segment.with_name(f"{segment.name}-journal")

    def is_made():
        with suppress(FileExistsError):  # a write is going on
            return os.mkfifo(pipe) is None

    run.wait_for(is_made, "the pipe")
    return pipe


@pytest.mark.parametrize("reporter", ["process", "thread"])
def test_a_disk_that_hangs_holds_up_neither_the_exports_nor_the_exit(tmp_path, reporter):
    code = "serve(['before']); pause('hang'); serve(['during']); pause('end')"
    with Toy(tmp_path, code, {"OTEL_LLM_INFERENCE_REPORTER": reporter}) as run:
        hang(run)
        run.release("hang")
        run.wait_for(lambda: run.telemetry.samples("gen_ai.server.request.duration") == 2, "the metrics")
        run.release("end")
        run.finish()
    assert [span["request.id"] for span in run.telemetry.spans("request")] == ["before", "during"]
    assert {point.value for point in run.telemetry.points("end_mark")} == {1}


def test_a_folder_that_is_removed_is_made_again_and_the_report_says_what_it_lacks(tmp_path):
    with Toy(tmp_path, "serve(['before']); pause('remove'); serve(['after']); pause('end')") as run:
        shell, began = Shell(run.blackbox), now()
        run.wait_for(shell.kept, "the history")
        shutil.rmtree(run.blackbox)
        run.release("remove")
        run.wait_for(shell.kept, "a new history")
        assert shell("explain", "after").stdout.startswith(b"after took")
        run.release("end")
        run.finish()
    report = shell.json("report", "--since", began)
    assert [*findings(report)] == ["incomplete-data"]
    assert [each["device_blocks"] for each in report["engines"]] == [4096]
