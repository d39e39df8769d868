"""The launches that a run's command makes, and the wait for their reporters."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from otel_llm_inference import settings
from otel_llm_inference.blackbox import location, record
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.heartbeat import Heartbeat, Progress
from otel_llm_inference.launch import folders, under_run
from otel_llm_inference.reporter.otel.span_queue import Batching

OUTLIVING_SECONDS = 6.0  # for a process that outlives the command. It covers one more export of metrics
SILENT_SECONDS = 60.0  # for a reporter that is alive and does nothing
_BEHIND_SECONDS = 2.0


class Launches:
    """The folders through which `run` finds its command's launches."""

    def __init__(self) -> None:
        # Where a launch would put them, so that those of a run that is killed outright are found again.
        self.journals = _new_folder(lambda: folders.chosen_parent(settings.read()))
        self.links = _new_folder(lambda: Path(tempfile.gettempdir()))
        self._last_changes: dict[Path, tuple[Progress, float]] = {}

    def unfinished(self) -> list[Path]:
        """A reporter removes its launch's folder, and the link to it, when all is sent."""
        inside = (each for parent in (self.journals, self.links) if parent for each in parent.glob("*"))
        return sorted({each.resolve() for each in inside if each.is_dir() or each.is_symlink()})

    def count_absent(self) -> int:
        """The processes that found no room for a journal, or for a launch."""
        return len([*self.links.glob(f"*{layout.ABSENT_SUFFIX}")]) if self.links else 0

    def count_unwritten(self) -> Counter[str]:
        return under_run.count_unwritten(self.links) if self.links else Counter()

    def wait(self, is_told_to_stop: Callable[[], bool], show: Callable[[int], None]) -> bool:
        """For as long as a reporter makes progress. Return whether the user let it."""
        began = time.monotonic()
        while backlogs := [found for each in self.unfinished() if (found := self._backlog(each, began)) is not None]:
            if is_told_to_stop():
                return False
            show(sum(backlogs))
            time.sleep(0.05)
        return True

    def close(self) -> None:
        if self.links:
            shutil.rmtree(self.links, ignore_errors=True)
        with suppress(OSError):  # journals that are left may still be in use
            if self.journals:
                self.journals.rmdir()

    def _backlog(self, launch: Path, began: float) -> int | None:
        """Its unsent spans, or none if there is nothing to wait for."""
        now, progress, is_running, has_reporter = time.monotonic(), Progress(), False, False
        with suppress(OSError), closing(Heartbeat.of(launch)) as heartbeat:
            progress, is_running = heartbeat.read(), record.is_running(launch)
            has_reporter = is_running or not heartbeat.take()  # a live process replaces a dead reporter
        if self._last_changes.setdefault(launch, (progress, now))[0] != progress:
            self._last_changes[launch] = progress, now
        silence = now - self._last_changes[launch][1]
        keeps_up = now - progress.until / 1e9 < _BEHIND_SECONDS and progress.unsent < Batching().batch_spans
        if is_running and keeps_up and now - began > OUTLIVING_SECONDS:
            return None
        if silence > (SILENT_SECONDS if has_reporter else 1):
            return None
        return progress.unsent


def _new_folder(parent: Callable[[], Path]) -> Path | None:
    """Without it the command runs all the same, and its launch says what is wrong."""
    with suppress(OSError):
        return Path(tempfile.mkdtemp(prefix=f"{location.LAUNCH_PREFIX}run-", dir=parent())).absolute()
    return None
