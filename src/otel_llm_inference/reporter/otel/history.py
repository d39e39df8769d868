"""Writes spans and metrics to a store, on a thread of its own, so that a slow disk holds up nothing else."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from otel_llm_inference.log import logger, printable
from otel_llm_inference.reporter.otel import stored
from otel_llm_inference.reporter.otel.metrics import Metrics, Snapshot
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Build, Priority
from otel_llm_inference.schema import attr, metric, registry, span
from otel_llm_inference.store import contents
from otel_llm_inference.store.contents import Chunk, Preamble, Series
from otel_llm_inference.store.folder import Folder

INTERVAL_SECONDS = 2.0
IDLE_SECONDS = 60.0  # between the chunks of an engine with nothing new
MAX_WAITING_SPANS = 80_000
MAX_CHUNK_SPANS = 2_000  # a backlog is written in parts, which a cap can remove and a lookup can skip
EARLY_WRITE_SPANS = 8_000  # so many do not wait, since each of their requests holds several kilobytes
_ROOM_FOR_INCIDENTS = 5_000  # spans, beyond that
_MAX_DESCRIPTIONS = 2_000
_WARNING_SECONDS = 600
_TICKING = metric.ENGINE_TIME.name, metric.LOOP_LAG.name


class History:
    """One reporter's writer. `prepare` makes the folder, if that is not there."""

    keeps_unsampled = True
    begins_with_a_write = True  # since a command only waits for the launches that it can find

    def __init__(
        self, folder: Folder, launch: str, resource: Mapping[str, Any], metrics: Metrics, prepare: Callable[[], object]
    ) -> None:
        self._folder, self._metrics, self._prepare = folder, metrics, prepare
        self._reporter = os.urandom(8).hex()
        bounds = {name: metrics.bounds_of(each) for name, each in registry.METRICS.items() if each.kind == "histogram"}
        self._preamble = Preamble(launch, registry.VERSION, dict(resource), bounds, contents.Spans([], []))
        self._descriptions: dict[object, Span] = {}
        self._waiting: list[tuple[int, Build]] = []
        self._waiting_spans = self._writing_spans = 0
        self.max_waiting_spans = MAX_WAITING_SPANS
        self.is_held_back = False  # while the fold has a backlog
        self._number, self._since = 0, metrics.start_time
        self._snapshot: Snapshot = {}
        self._values: list[Series] = []
        self.written_at, self._warned_at = 0.0, -float("inf")
        self._has_ended = False
        self._writing, self._stop, self._wake = threading.Lock(), threading.Event(), threading.Event()
        metrics.delivered[self] = 0

    def start(self) -> None:
        threading.Thread(target=self._run, name="otel-llm-inference history", daemon=True).start()

    @property
    def unwritten(self) -> int:
        with self._metrics.lock:
            return self._waiting_spans + self._writing_spans

    def put(self, count: int, build: Build, priority: Priority) -> None:
        with self._metrics.lock:
            if self._waiting_spans + count > self.max_waiting_spans + _ROOM_FOR_INCIDENTS * (
                priority < Priority.ORDINARY
            ):
                self._lose(count, "the disk or the reporter is too slow")
            else:
                self._waiting.append((count, build))
                self._waiting_spans += count
                if self._waiting_spans - count <= EARLY_WRITE_SPANS < self._waiting_spans:
                    self._wake.set()

    def flush(self) -> None:
        with self._writing:
            if not self._stop.is_set():
                self._write()

    def close(self, has_ended: bool) -> None:
        with self._writing:
            self._stop.set()
            self._wake.set()
            self._has_ended = has_ended
            self._write()
            self._folder.close()

    def _run(self) -> None:
        with self._writing:  # a reporter that replaces another has not seen the engines start
            for each in self._folder.earlier_preambles():
                self._preamble = replace(self._preamble, inherited=each.inherited or each.descriptions)
        if self.begins_with_a_write and self._is_due():
            self.flush()
        while not self._stop.is_set():
            self._wake.wait(INTERVAL_SECONDS)
            self._wake.clear()
            if self._is_due():
                self.flush()

    def _is_due(self) -> bool:
        return not self.is_held_back or self._waiting_spans > EARLY_WRITE_SPANS

    def _is_wanted(self) -> bool:
        return True

    def _write(self) -> None:
        metrics = self._metrics
        with metrics.lock:  # so that the metrics count exactly these requests
            builds, self._waiting = self._waiting, []
            self._writing_spans, self._waiting_spans = self._waiting_spans, 0
            snapshot, revision, now = metrics.snapshot(), metrics.revision, time.monotonic_ns()
        try:
            series = [*stored.series(snapshot, self._snapshot)]
            values = [Series(it.metric, it.labels, it.value) for it in series if it.metric not in _TICKING]
            is_idle = not builds and values == self._values and time.monotonic() < self.written_at + IDLE_SECONDS
            if is_idle and not self._stop.is_set():
                self._folder.touch()
            else:
                self._add(builds, contents.pack(series), now)
                self._snapshot, self._values = snapshot, values
        except (OSError, sqlite3.Error) as error:
            self._failed(self._writing_spans, getattr(error, "strerror", None) or str(error))
        except Exception as error:
            logger.debug("The history failed.", exc_info=True)
            self._failed(self._writing_spans, f"a fault in otel-llm-inference ({type(error).__name__})")
        with metrics.lock:  # even after a failure, or a full disk would keep ended engines' series alive
            metrics.delivered[self], self._writing_spans = revision, 0

    def _add(self, builds: list[tuple[int, Build]], metrics: bytes, now: int) -> None:
        """All the parts have the same time and metrics, so a window takes all of them or none."""
        clock = self._metrics.clock.read()
        for count, part in _parts(builds):
            chunk = self._chunk(part, metrics, now, *clock, is_last=self._has_ended and count == self._writing_spans)
            if not self._is_wanted():
                return
            self._prepare()
            self._folder.add(chunk, self._preamble)
            self._number, self._since = self._number + 1, chunk.until - chunk.clock_step
            self._writing_spans, self.written_at = self._writing_spans - count, time.monotonic()

    def _chunk(self, builds: list[Build], metrics: bytes, now: int, epoch: int, step: int, is_last: bool) -> Chunk:
        of_requests: list[Span] = []
        incidents: list[Span] = []
        roots = []
        for build in builds:
            if (spans := build())[0].name == span.REQUEST:
                of_requests += spans
                roots.append(spans[0])
            else:
                incidents += spans
        self._describe([*filter(stored.describes_an_engine, incidents)], epoch - step)
        return Chunk(
            self._reporter,
            self._number,
            since=self._since + step,
            until=epoch + now,
            clock_step=step,
            is_last=is_last,
            request_count=len(roots),
            names=contents.index_of(stored.names(roots)),
            requests=contents.pack(stored.batch(of_requests, epoch)),
            incidents=contents.pack(stored.batch(incidents, epoch)),
            metrics=metrics,
        )

    def _describe(self, spans: list[Span], epoch: int) -> None:
        if not spans:
            return
        for each in spans:
            key = (each.attributes.get(attr.ENGINE_INDEX),) if each.name == span.COST_MODEL else each.span_id
            self._descriptions.pop(key, None)
            self._descriptions[key] = each
        self._descriptions = dict([*self._descriptions.items()][-_MAX_DESCRIPTIONS:])
        self._preamble = replace(self._preamble, descriptions=stored.batch(self._descriptions.values(), epoch))

    def _failed(self, spans: int, cause: str) -> None:
        self._lose(spans, cause)

    def _lose(self, spans: int, cause: str) -> None:
        if spans:
            self._metrics.dropped("history", spans)
        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            message = "Requests are missing from %s: %s. The engine, and what is sent to a collector, are not affected."
            logger.warning(message, printable(str(self._folder.path)), cause)


def _parts(builds: list[tuple[int, Build]]) -> Iterator[tuple[int, list[Build]]]:
    """At least one, each with its number of spans. The list is emptied, since a build keeps the spans it has made."""
    builds.reverse()
    while True:
        count, part = 0, []
        while builds and count < MAX_CHUNK_SPANS:
            spans, build = builds.pop()
            count += spans
            part.append(build)
        yield count, part
        if not builds:
            return
