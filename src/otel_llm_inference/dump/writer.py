"""The writer's process. It outlives the engine's, so the step that kills the engine still reaches the file."""

import json
import marshal
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from otel_llm_inference.dump import columns
from otel_llm_inference.dump.folder import Limits
from otel_llm_inference.dump.format import Record
from otel_llm_inference.dump.queue import Receiver
from otel_llm_inference.dump.series import Series

FLUSH_SECONDS = 1.0
_PAUSE_MILLISECONDS = 10


class Writer:
    """The open dumps of one engine process, to which it writes each message."""

    def __init__(self, directory: Path, limits: Limits) -> None:
        self._directory = directory
        self._limits = limits
        self._series: dict[str, Series] = {}
        self._confused: set[str] = set()  # dumps whose engine has to restate its requests
        self._lost = 0
        self._trouble: str | None = None

    def take(self, dump: str, records: list[Any] | None) -> None:
        """No records means that the engine is gone."""
        if records is None:
            self._confused.discard(dump)
            if series := self._series.pop(dump, None):
                series.close()
                self._collect(series)
            return
        for record in records:
            if isinstance(record, dict) and record["type"] == "header":
                self._series.setdefault(dump, Series(self._directory, record, self._limits))
                self._confused.discard(dump)
            elif dump in self._confused:
                self._lost += 1
            else:
                self._write(dump, record)

    def flush(self) -> Record:
        """Return what the engine's process must know."""
        for series in self._series.values():
            series.flush()
            self._collect(series)
        return {"lost": self._lost, "trouble": self._trouble, "restate": sorted(self._confused)}

    def close(self) -> None:
        for dump in list(self._series):
            self.take(dump, None)

    def _write(self, dump: str, message: Any) -> None:
        try:
            self._series[dump].write(columns.expand(message))
        except (ValueError, TypeError, KeyError) as error:
            self._series[dump].write({"type": "gap", "records": 1, "cause": "write failed"})
            self._confused.add(dump)
            self._lost += 1
            self._trouble = f"a record made no sense ({type(error).__name__})"

    def _collect(self, series: Series) -> None:
        self._lost, series.lost = self._lost + series.lost, 0
        self._trouble = series.trouble or self._trouble


def main(directory: str, *numbers: str) -> None:
    for ending in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:  # it ends when the engine's process has
        signal.signal(ending, signal.SIG_IGN)
    memory, lifeline, *limits = map(int, numbers)
    receiver, writer = Receiver(memory, lifeline), Writer(Path(directory), Limits(*limits))
    next_flush = time.monotonic() + FLUSH_SECONDS
    while not receiver.has_ended:
        for message in receiver.take(_PAUSE_MILLISECONDS):
            writer.take(*(json.loads if message[:1] == b"[" else marshal.loads)(message))  # the extension sends JSON
        if receiver.has_ended:
            writer.close()
        if receiver.has_ended or time.monotonic() >= next_flush:
            with suppress(OSError):  # the engine's process has gone
                os.write(1, json.dumps(writer.flush()).encode() + b"\n")
            next_flush = time.monotonic() + FLUSH_SECONDS
