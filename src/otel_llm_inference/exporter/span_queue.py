"""Spans wait here to be built and sent, on a thread of their own, so that the fold never waits for them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec.structs import replace

from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.span import Span
from otel_llm_inference.log import logger
from otel_llm_inference.schema import attr

Sink = Callable[[Iterable[Span], int], bool]  # it is also given what to add to their times for the wall clock
Build = Callable[[], Sequence[Span]]
_WARNING_SECONDS = 600
_RETRY_SECONDS = 1.0


class Unavailable(Exception):
    """A sink raises this when the same spans may be accepted later. It returns False when they never will be."""


class Priority(IntEnum):
    """The first is sent first and shed last."""

    INCIDENT = 0  # crashes, stalls, compiles and start-up
    NOTABLE = 1  # steps, preemptions and requests that failed
    ORDINARY = 2


class Batching(NamedTuple):
    queued_spans: int = 16384
    batch_spans: int = 512
    delay_seconds: float = 0.5


class SpanQueue:
    def __init__(self, sink: Sink, metrics: Metrics, batching: Batching) -> None:
        self._sink = sink
        self._metrics = metrics
        self._batching = batching
        self._waiting: list[deque[tuple[int, Build]]] = [deque() for _ in Priority]
        self._spans = self._sending = 0
        self._changed = threading.Condition(threading.Lock())
        self._is_flushing = self._is_closed = self._has_shed = self._is_unavailable = False
        self.last_success = self._next_warning = 0.0
        self.holds_ordinary_back = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="otel-llm-inference spans", daemon=True).start()

    @property
    def unsent(self) -> int:
        with self._changed:
            return self._spans + self._sending

    def put(self, count: int, build: Build, priority: Priority) -> None:
        """`build` gives `count` spans, which are sent or shed together."""
        shed, room = 0, self._batching.queued_spans
        with self._changed:
            self._waiting[priority].append((count, build))
            self._spans += count
            while self._spans - shed > room:
                shed += next(filter(None, reversed(self._waiting))).pop()[0]
            self._spans -= shed
            if not self._sending and self._is_due():
                self._changed.notify_all()
        if shed and self._is_unavailable:  # a larger queue is not the cure
            self._count_failure(shed)
        elif shed:
            self._metrics.dropped("queue_full", shed)
            if not self._has_shed:
                self._has_shed = True
                logger.warning(
                    "Spans come faster than they can be sent, so those of ordinary requests are shed first. Metrics "
                    "still count every request, and llm_inference.dropped counts the spans."
                )

    def send_batch(self) -> bool:
        """Return whether there was anything to send."""
        taken: list[tuple[deque[tuple[int, Build]], int, Build]] = []
        with self._changed:
            for waiting in self._waiting[: Priority.ORDINARY] if self.holds_ordinary_back else self._waiting:
                while waiting and (not taken or self._sending + waiting[0][0] <= self._batching.batch_spans):
                    count, build = waiting.popleft()
                    self._spans, self._sending = self._spans - count, self._sending + count
                    taken.append((waiting, count, build))
        if taken:
            self._send([build for *_, build in taken])
            with self._changed:
                for waiting, count, build in reversed(taken) if self._is_unavailable else ():
                    waiting.appendleft((count, build))
                    self._spans += count
                self._sending = 0
                self._changed.notify_all()
        return bool(taken)

    def flush(self, seconds: float) -> None:
        """Wait until all is sent, but no longer than this."""
        with self._changed:
            self._is_flushing, self.holds_ordinary_back = True, False
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._spans or self._sending), seconds)
            self._is_flushing = False

    def close(self) -> int:
        """Give up what is still unsent, and return how many spans that is."""
        with self._changed:
            unsent, self._is_closed = self._spans + self._sending, True
            self._changed.notify_all()
        if unsent:
            self._count_failure(unsent)
        return unsent

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, self._batching.delay_seconds)
                if self._is_closed:
                    return
            if self.send_batch() and self._is_unavailable:
                time.sleep(_RETRY_SECONDS)

    def _is_due(self) -> bool:
        enough = 1 if self._is_flushing else min(self._batching.batch_spans, self._batching.queued_spans)
        return self._is_closed or (self._spans >= enough and not self.holds_ordinary_back)

    def _send(self, builds: list[Build]) -> None:
        epoch, step = self._metrics.clock.read()
        spans = (span for build in builds for span in build())
        if step:  # it goes first, so that a limit on attributes keeps it
            spans = (replace(span, attributes={attr.CLOCK_STEP: step / 1e9, **span.attributes}) for span in spans)
        try:
            has_succeeded = self._sink(spans, epoch)
        except Unavailable:
            self._is_unavailable = True
            return
        except Exception:
            has_succeeded = False
            logger.debug("An export of spans failed.", exc_info=True)
        self._is_unavailable = False
        if has_succeeded:
            self.last_success = time.monotonic()
        elif not self._is_closed:
            self._count_failure(self._sending)

    def _count_failure(self, spans: int) -> None:
        self._metrics.dropped("export_failed", spans)
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            logger.warning("%d spans were dropped. llm_inference.dropped counts these and any more.", spans)
