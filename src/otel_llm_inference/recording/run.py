"""One run: the command, the receiver for its own telemetry, and the recording that comes of it."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference.log import printable
from otel_llm_inference.recording import environment
from otel_llm_inference.recording.command import Command
from otel_llm_inference.recording.folder import Recording
from otel_llm_inference.recording.launches import Launches
from otel_llm_inference.recording.receiver import Receiver
from otel_llm_inference.report.wording import counted, size

PROGRESS_SECONDS = 3.0


class Outcome(NamedTuple):
    """How a run ended, and what it recorded."""

    exit_code: int
    recording: Recording
    refused: Mapping[str, int]  # exports, by the reason
    unfinished: Sequence[Path]  # the folders of launches whose reporter had not finished
    was_interrupted: bool
    absent: int  # processes that had no journal


def record(words: Sequence[str], out: Path | None, cap: int) -> Outcome:
    command = Command(words, environment.search_path())
    with command.taking_signals(), closing(Recording(out, cap)) as recording:
        with suppress(OSError):
            print(f"otel-llm-inference: recording in {printable(str(recording.folder))}", file=sys.stderr)
        with closing(Launches()) as launches, Receiver(recording.append) as receiver:
            places = launches.journals, launches.links, recording.folder
            exit_code = command.run(environment.for_command(receiver.endpoint, *places, recording.room))
            was_interrupted = not launches.wait(command.is_told_to_stop, _Progress(recording).show)
            unfinished, absent, unwritten = launches.unfinished(), launches.count_absent(), launches.count_unwritten()
        recording.unwritten += unwritten
        recording.mark_end(exit_code, not unfinished, receiver.refused.total(), absent)
    return Outcome(exit_code, recording, receiver.refused, unfinished, was_interrupted, absent)


class _Progress:
    """The progress that `run` shows while it waits for the reporters."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._due = time.monotonic() + 1

    def show(self, backlog: int) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + PROGRESS_SECONDS
        so_far = f"{size(self._recording.size)} recorded"
        so_far += f", {counted(backlog, 'span')} to go" if backlog else ""
        with suppress(OSError):
            print(f"otel-llm-inference: waiting for the reporter ({so_far}). Ctrl-C stops waiting.", file=sys.stderr)
