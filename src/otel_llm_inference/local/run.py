"""One run: the command, the receiver that it sends to, and the recording and summary that come of it."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference import sdk_setup
from otel_llm_inference.local import environment, summary_text
from otel_llm_inference.local.command import Command
from otel_llm_inference.local.errors import CannotRun
from otel_llm_inference.local.otlp_json import Export
from otel_llm_inference.local.receiver import Receiver
from otel_llm_inference.local.recording import Recording
from otel_llm_inference.local.summary import Summary
from otel_llm_inference.local.wording import Section, counted, lay_out, size

# Covers a reporter's last flush and shutdown, or one more metric export if a worker outlives the command.
REPORTER_SECONDS = 6.0


class Outcome(NamedTuple):
    exit_code: int
    summary: str


def record(words: Sequence[str], out: Path | None, cap: int) -> Outcome:
    command = Command(words, environment.search_path())
    summary = Summary()
    with command.taking_signals(), _journal_folder() as journals, closing(Recording(out, cap)) as recording:

        def consume(signal: str, export: Export) -> None:
            recording.append(signal, export)
            summary.add(export)

        with Receiver(consume) as receiver:
            exit_code = command.run(environment.for_command(receiver.endpoint, journals))
            _wait_for_reporters(journals, command)
    sections: list[Section] = [
        *summary_text.sections(summary),
        ("No data", _why_no_data(summary)),
        ("Refused", (f"{counted(count, 'export')} {reason}" for reason, count in receiver.refused.items())),
        ("Cut short", _cut_short(journals)),
        ("Recording", _describe(recording)),
    ]
    title = f"otel-llm-inference: the command exited with code {exit_code}"
    return Outcome(exit_code, f"\n{title}\n{lay_out(sections)}")


@contextmanager
def _journal_folder() -> Iterator[Path]:
    """The reporter is detached, so the only sign that it has finished is that its launch's folder is gone."""
    parent = os.environ.get(environment.JOURNAL_DIR_VARIABLE, "").strip() or None
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="otel-llm-inference-run-", dir=parent)).absolute()
    except OSError as error:
        message = f"Cannot make a folder for journals: {error}. Set {environment.JOURNAL_DIR_VARIABLE} to another."
        raise CannotRun(message) from error
    try:
        yield folder
    finally:
        with suppress(OSError):  # journals that are left may still be in use
            folder.rmdir()


def _wait_for_reporters(journals: Path, command: Command) -> None:
    deadline = time.monotonic() + REPORTER_SECONDS
    while any(journals.glob("*")) and time.monotonic() < deadline and not command.signalled_after_end:
        time.sleep(0.02)


def _why_no_data(summary: Summary) -> Iterator[str]:
    if summary.has_our_data:
        return
    yield "telemetry arrived, but none from an engine" if summary.exports else "no telemetry arrived"
    if sdk_setup.is_disabled():
        yield "OTEL_SDK_DISABLED is true: unset it"
        return
    yield "check that the command got as far as starting a supported engine,"
    yield "that its Python has otel-llm-inference installed,"
    yield "and that it keeps PYTHONPATH and OTEL_* (python -I, -E, sudo and containers do not)"


def _cut_short(journals: Path) -> Iterator[str]:
    if journals.exists():
        yield "the reporter had not finished, so the last data may be missing"
        yield f"an engine process may still be running; its journals are in {journals}"


def _describe(recording: Recording) -> Iterator[str]:
    if recording.kept.exports:
        yield f"{recording.folder} ({size(recording.kept.bytes)})"
    else:
        yield "nothing was written"
    if recording.over_cap.exports:
        lost = f"{counted(recording.over_cap.exports, 'export')} ({size(recording.over_cap.bytes)})"
        yield f"{lost} left out to stay under --max-megabytes {recording.cap >> 20}"
        yield "the start and the newest data are kept, and this summary covers the whole run"
    if recording.unwritten.exports:
        yield f"{counted(recording.unwritten.exports, 'export')} could not be written: {recording.write_error}"
