"""One run: the command, the receiver that it sends to, and the recording that comes of it."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference import settings
from otel_llm_inference.blackbox import location
from otel_llm_inference.capture.launch import folders
from otel_llm_inference.recording import environment
from otel_llm_inference.recording.command import Command
from otel_llm_inference.recording.errors import CannotRun
from otel_llm_inference.recording.folder import Recording
from otel_llm_inference.recording.receiver import Receiver

# Covers a reporter's last flush and shutdown, or one more metric export if a worker outlives the command.
REPORTER_SECONDS = 6.0


class Outcome(NamedTuple):
    exit_code: int
    recording: Recording
    refused: Mapping[str, int]  # exports, by the reason
    journals: Path  # still there if the reporter had not finished


def record(words: Sequence[str], out: Path | None, cap: int) -> Outcome:
    command = Command(words, environment.search_path())
    with (
        command.taking_signals(),
        _journal_folder() as journals,
        closing(Recording(out, cap)) as recording,
        Receiver(recording.append) as receiver,
    ):
        exit_code = command.run(environment.for_command(receiver.endpoint, journals))
        _wait_for_reporters(journals, command)
    return Outcome(exit_code, recording, receiver.refused, journals)


@contextmanager
def _journal_folder() -> Iterator[Path]:
    """The reporter is detached, so the only sign that it has finished is that its launch's folder is gone."""
    try:
        folder = Path(tempfile.mkdtemp(prefix=f"{location.LAUNCH_PREFIX}run-", dir=_journal_parent())).absolute()
    except OSError as error:
        message = f"Cannot make a folder for journals: {error}. Set {environment.JOURNAL_DIR_VARIABLE} to another."
        raise CannotRun(message) from error
    try:
        yield folder
    finally:
        with suppress(OSError):  # journals that are left may still be in use
            folder.rmdir()


def _journal_parent() -> Path | None:
    """Where a launch would put them, so that those of a run that is killed outright are found again."""
    chosen = settings.read()
    try:
        return folders.chosen_parent(chosen)
    except OSError:
        if chosen.journal_dir:
            raise
        return None  # the temporary folder


def _wait_for_reporters(journals: Path, command: Command) -> None:
    deadline = time.monotonic() + REPORTER_SECONDS
    while any(journals.glob("*")) and time.monotonic() < deadline and not command.signalled_after_end:
        time.sleep(0.02)
