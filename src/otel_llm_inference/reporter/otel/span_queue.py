"""Spans wait here to be built and sent, on a thread of their own, so that the fold never waits for them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec.structs import replace

from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel.answers import Failure
from otel_llm_inference.reporter.otel.delivery import EXPORTER_FAILED, Attempt, Warnings, backoff_seconds, failure_of
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.schema import attr

# A sink is also given what to add to the spans' times for the wall clock. It returns whether they were accepted, or
# the attempts that deliver them.
Sink = Callable[[Iterable[Span], int], bool | Iterator[Attempt]]
Build = Callable[[], Sequence[Span]]
_OUT_OF_TIME = Failure("unavailable", "the time for sending them at exit ran out", "Check that the collector keeps up.")


class Priority(IntEnum):
    """The first is sent first and shed last."""

    INCIDENT = 0  # crashes, stalls, compiles and start-up
    NOTABLE = 1  # steps, preemptions and requests that failed
    ORDINARY = 2


class Batching(NamedTuple):
    """The limits of a span queue, as the `OTEL_BSP_*` variables set them."""

    queued_spans: int = 16384
    batch_spans: int = 512
    delay_seconds: float = 0.5


class SpanQueue:
    """The spans that wait for one exporter, by priority."""

    def __init__(self, sink: Sink, metrics: Metrics, batching: Batching, destination: str = "the tracer") -> None:
        self._sink = sink
        self._metrics = metrics
        self._batching = batching
        self._waiting: list[deque[tuple[int, Build]]] = [deque() for _ in Priority]
        self._spans = self._sending = 0
        self._settled = 0  # of those being sent, the spans that are accepted or counted as lost
        self._changed = threading.Condition(threading.Lock())
        self._is_flushing = self._is_closed = self._has_shed = False
        self._outage: Failure | None = None
        self._warnings = Warnings("span", destination)
        self.last_success = 0.0
        self.not_before = 0.0  # the end of the last wait that the collector asked for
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
        if shed and (outage := self._outage):  # a larger queue is not the cure
            self._note(Attempt(lost=shed, failure=outage))
        elif shed:
            self._metrics.dropped("queue_full", shed)
            if not self._has_shed:
                self._has_shed = True
                logger.warning(
                    "Spans come faster than they can be sent, so those of ordinary requests are shed first. Metrics "
                    "still count every request, and llm_inference.dropped counts the spans."
                )

    def send_batch(self) -> bool:
        """Return whether there was anything to send. While the collector is unavailable, this waits for it."""
        builds: list[Build] = []
        with self._changed:
            for waiting in self._waiting[: Priority.ORDINARY] if self.holds_ordinary_back else self._waiting:
                while waiting and (not builds or self._sending + waiting[0][0] <= self._batching.batch_spans):
                    count, build = waiting.popleft()
                    self._spans, self._sending = self._spans - count, self._sending + count
                    builds.append(build)
        if builds:
            self._send(builds)
            with self._changed:
                self._sending = self._settled = 0
                self._changed.notify_all()
        return bool(builds)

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
            unsent, self._is_closed = self._spans + self._sending - self._settled, True
            self._changed.notify_all()
        if unsent:
            self._note(Attempt(lost=unsent, failure=self._outage or _OUT_OF_TIME))
        return unsent

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, self._batching.delay_seconds)
                if self._is_closed:
                    return
            self.send_batch()

    def _is_due(self) -> bool:
        enough = 1 if self._is_flushing else min(self._batching.batch_spans, self._batching.queued_spans)
        return self._is_closed or (self._spans >= enough and not self.holds_ordinary_back)

    def _send(self, builds: list[Build]) -> None:
        failures = 0
        for attempt in self._attempts(builds):
            with self._changed:
                if self._is_closed:  # `close` has counted these spans
                    return
                self._settled += attempt.accepted + attempt.lost
                self._outage = outage = attempt.failure if attempt.must_retry else None
            self._note(attempt)
            failures = failures + 1 if outage else 0
            if outage and not self._wait_to_retry(outage.retry_seconds, failures):
                return

    def _wait_to_retry(self, asked_seconds: float, failures: int) -> bool:
        """Return whether the queue is still open."""
        if asked_seconds:
            self.not_before = time.monotonic() + asked_seconds
        with self._changed:
            return not self._changed.wait_for(lambda: self._is_closed, max(asked_seconds, backoff_seconds(failures)))

    def _attempts(self, builds: list[Build]) -> Iterator[Attempt]:
        epoch, step = self._metrics.clock.read()
        spans = (span for build in builds for span in build())
        if step:  # it goes first, so that a limit on attributes keeps it
            spans = (replace(span, attributes={attr.CLOCK_STEP: step / 1e9, **span.attributes}) for span in spans)
        try:
            outcome = self._sink(spans, epoch)
            if isinstance(outcome, Iterator):
                yield from outcome
            else:
                yield Attempt(self._sending) if outcome else Attempt(lost=self._sending, failure=EXPORTER_FAILED)
        except Exception as error:
            yield Attempt(lost=self._sending - self._settled, failure=failure_of(error))

    def _note(self, attempt: Attempt) -> None:
        if attempt.accepted:
            self.last_success = time.monotonic()
        if attempt.lost:
            self._metrics.dropped("export_failed", attempt.lost)
        self._warnings.about(attempt)
