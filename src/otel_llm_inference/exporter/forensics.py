"""What only the outside of a stuck or dead engine can get: its stacks, and a copy of its journals."""

import os
import re
import time
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from pathlib import Path

from otel_llm_inference import library_paths
from otel_llm_inference.blackbox import location, record
from otel_llm_inference.journal import doorbell, layout, stacks
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.log import logger, printable
from otel_llm_inference.settings import Settings

ANSWER_SECONDS = 1.2
LEAST_GIL_WAITS = 20
MOST_FRAMES = 14
MOST_BYTES = 1 << 18
_THREAD = re.compile(r"^(?:Current t|T)hread 0x\w+.*:$", re.MULTILINE)
_PLUMBING = re.compile(r'otel_llm_inference/|"threading\.py".* in (_bootstrap|run)')
_OUR_THREADS = re.compile(
    r"launch/(watchdog|stack_sampler)\.py|exporter/(thread|span_queue)\.py|journal/(folder|doorbell)\.py"
    r"|opentelemetry/sdk/"
)


class Forensics:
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
            with suppress(OSError):
                os.truncate(stacks.path_beside(reader.path), 0)
            reader.header[layout.STACKS_ASKED_WORD] += 1
        silent = _wait_for(asked.values(), _has_answered)
        # The signal is safe only while no Python runs. Sent to a stopped process, it would arrive as that runs again.
        sleeps = {reader.pid: _count_sleeps(reader) for reader in silent}

        def waits_for_gil(reader: JournalReader) -> bool:
            return _count_sleeps(reader) - sleeps[reader.pid] >= LEAST_GIL_WAITS and not _has_answered(reader)

        self.show_life()
        not_running = _wait_for(silent, lambda reader: waits_for_gil(reader) or _has_answered(reader))
        notes = {reader.pid: ", which seems to be stopped" for reader in not_running if sleeps[reader.pid]}
        for reader in (blocked := [*filter(waits_for_gil, silent)]):
            notes[reader.pid] = ", whose GIL was not released"
            thread = reader.header[layout.SIGNAL_THREAD_WORD]
            if thread and not reader.writer_gone() and stacks.catches_signal(reader.pid):
                stacks.signal_thread(reader.pid, thread)
        if blocked:
            time.sleep(0.3)
        return "\n".join(f"Process {pid} ({titles[pid]}){notes.get(pid, '')}\n{_read(asked[pid])}" for pid in asked)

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

    def keep(self, kind: str, cause: str, stacks: str = "") -> Path | None:
        self.show_life()
        try:
            return record.keep(self._journals.folder, location.make(self._settings), kind, cause, stacks)
        except OSError as error:
            logger.warning("The black box could not be written: %s. Set OTEL_LLM_INFERENCE_BLACKBOX_DIR.", error)
            return None


def log_line(kind: str, cause: str, kept: Path | None) -> str:
    return printable(f"{kind}: {cause}." + (f" See: {location.command_to_read(kept)}" if kept else ""))


def _wait_for(readers: Collection[JournalReader], is_done: Callable[[JournalReader], bool]) -> list[JournalReader]:
    """Return those that are not done in time."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while (left := [each for each in readers if not is_done(each)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def _count_sleeps(reader: JournalReader) -> int:
    return stacks.count_sleeps(reader.pid, reader.header[layout.SIGNAL_THREAD_WORD])


def _has_answered(reader: JournalReader) -> bool:
    return reader.header[layout.STACKS_GIVEN_WORD] == reader.header[layout.STACKS_ASKED_WORD]


def _is_ours(thread: str) -> bool:
    """By where it began: the engine's own thread can be stuck inside the SDK."""
    frames = [each for each in thread.splitlines() if "File " in each and '/threading.py"' not in each]
    return bool(frames and _OUR_THREADS.search(frames[-1]))


def _read(reader: JournalReader) -> str:
    """faulthandler lists the main thread last, and each thread's innermost frame first. Both are turned round."""
    dump = ""
    with suppress(OSError), stacks.path_beside(reader.path).open(errors="replace") as file:
        dump = file.read(MOST_BYTES)
    lines = []
    threads = [thread for thread in reversed(_THREAD.split(dump)[1:]) if not _is_ours(thread)]
    for number, thread in enumerate(threads):
        frames = [library_paths.shorten(each) for each in thread.splitlines() if "File " in each]
        theirs = [frame for frame in frames if not _PLUMBING.search(frame)][:MOST_FRAMES]
        lines += [f" Thread {number}", *reversed(theirs)] if theirs else []
    return "\n".join(lines) or " no answer"
