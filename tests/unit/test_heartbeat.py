import errno
import os
from contextlib import closing

import pytest

from otel_llm_inference.blackbox.location import LaunchFolder
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.launch.reporter_process import SILENT_CHECKS, ReporterProcess


@pytest.fixture
def heartbeat(tmp_path):
    Heartbeat.create(tmp_path)
    with closing(Heartbeat.of(tmp_path)) as held:
        held.take()
        held.note(pid=12345, until=7)
        yield held


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_silent_reporter_is_killed_unless_the_disk_is_why(tmp_path, heartbeat, monkeypatch, is_disk_full):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    killed, watcher = [], ReporterProcess(tmp_path)
    monkeypatch.setattr(os, "kill", lambda pid, _: killed.append(pid))
    if is_disk_full:
        monkeypatch.setattr(os, "pwrite", refuse)
        heartbeat.note(until=8)
    for _ in range(SILENT_CHECKS + 2):
        watcher.check()
    assert killed == ([] if is_disk_full else [12345])


def test_a_removed_heartbeat_comes_back_locked_and_with_its_progress(tmp_path, heartbeat):
    (tmp_path / "reporter").unlink()
    assert heartbeat.restore(tmp_path)
    heartbeat.note(unsent=3)
    with closing(Heartbeat.of(tmp_path)) as seen:
        assert (seen.take(), seen.read().until, seen.read().unsent) == (False, 7, 3)


def test_a_reporter_learns_that_another_has_taken_its_place(tmp_path, heartbeat):
    (tmp_path / "reporter").unlink()
    Heartbeat.create(tmp_path)
    assert not heartbeat.restore(tmp_path)


def test_a_launchs_folder_is_not_restored_inside_one_that_others_can_write(tmp_path):
    (launch := tmp_path / "box/launch").mkdir(0o700, parents=True)
    launch.parent.chmod(0o700)
    folder = LaunchFolder(launch)
    launch.rmdir()
    launch.parent.chmod(0o777)
    with pytest.raises(PermissionError, match="not private"):
        folder.restore()
    assert not launch.exists()
