"""What only the outside of a stuck or dead engine can get: its stacks, and a copy of its journals."""

import time
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.blackbox import location, record
from otel_llm_inference.journal import doorbell, layout
from otel_llm_inference.journal.doorbell import stacks_path
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.probes import stacks
from otel_llm_inference.settings import Settings

ANSWER_SECONDS = 1.2


class Forensics:
    """The reporter's reach into a launch's processes, through their journals' headers and files."""

    def __init__(self, journals: Journals, settings: Settings) -> None:
        # Many engines that hang together keep us here for so long that we would be killed as stuck ourselves.
        self.show_life: Callable[[], None] = lambda: None
        self._journals = journals
        self._settings = settings

    def stacks(self, titles: Mapping[int, str]) -> str:
        """The threads of these processes, in the order given."""
        self.show_life()
        by_pid = {reader.pid: reader for reader in self._journals.readers}
        asked = {pid: by_pid[pid] for pid in titles if pid in by_pid}
        for reader in asked.values():
            reader.header[layout.STACKS_ASKED_WORD] += 1
        silent, parts = _wait_for_answers(asked.values()), []
        for pid, reader in asked.items():
            self.show_life()
            if reader in silent:
                note = "which is stopped" if stacks.is_stopped(pid) else "which did not answer"
                parts.append(f"Process {pid} ({titles[pid]}), {note}\n{stacks.from_outside(pid)}")
            else:
                parts.append(f"Process {pid} ({titles[pid]})\n{stacks.from_dump(stacks_path(reader.path))}")
        return "\n".join(parts)

    def sample_stacks(self, pids: Container[int], nanoseconds: int) -> None:
        """They come as events, for so long."""
        for reader in self._journals.readers:
            if reader.pid in pids:
                reader.header[layout.SAMPLE_UNTIL_WORD] = time.monotonic_ns() + nanoseconds
                doorbell.ring(reader.path)

    def collection_times(self, pid: int) -> list[int]:
        """Nanoseconds so far, by generation."""
        header = next((reader.header for reader in self._journals.readers if reader.pid == pid), None)
        return [header[word] if header else 0 for word in layout.GC_WORDS]

    def keep(self, kind: str, cause: str, stacks: str = "", details: Sequence[str] = ()) -> Path | None:
        self.show_life()
        tails = {}
        for reader in self._journals.readers:
            with suppress(ValueError):  # it has been emptied
                tails[reader.path.name] = reader.cut_tail()
        try:
            return record.keep(tails, location.make(self._settings), kind, cause, stacks, details=details)
        except OSError as error:
            logger.warning("The black box could not be written: %s. Set OTEL_LLM_INFERENCE_BLACKBOX_DIR.", error)
            return None


def _wait_for_answers(readers: Collection[JournalReader]) -> list[JournalReader]:
    """Return those that have not written their stacks in time: they are stopped, or a thread keeps their GIL."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while (left := [each for each in readers if not _has_answered(each)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def _has_answered(reader: JournalReader) -> bool:
    return reader.header[layout.STACKS_GIVEN_WORD] == reader.header[layout.STACKS_ASKED_WORD]
