"""Times a sample of one rank's steps with CUDA events, which are polled and never waited for.

All of it is on the worker's thread: a CUDA call from another would spoil a graph that is being captured.
"""

import sys
import time
from collections import deque
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.journal.events import StepTimedOnDevice

SAMPLE_NS = 100_000_000
MAX_PENDING = 8


def is_on_cuda() -> bool:
    """Asked so as to open no context."""
    return bool(sys.modules["torch"].cuda.is_initialized())


class DeviceTimer:
    """The CUDA events that time a sample of one rank's steps."""

    def __init__(self, steps: WorkerSteps) -> None:
        self._steps = steps
        self._cuda = sys.modules["torch"].cuda
        self._due = 0
        self._start: Any = None
        self._pending: deque[tuple[int, Any, Any]] = deque()

    def begin(self) -> None:
        self._start, now = None, time.monotonic_ns()
        if (now < self._due and not self._pending) or self._cuda.is_current_stream_capturing():
            return
        while self._pending and self._pending[0][2].query():
            number, start, end = self._pending.popleft()
            nanoseconds = round(start.elapsed_time(end) * 1e6)
            launch.record(StepTimedOnDevice(self._steps.engine, number, self._steps.rank, nanoseconds))
        if now >= self._due and len(self._pending) < MAX_PENDING:
            self._due, self._start = now + SAMPLE_NS, self._mark()

    def end(self, has_failed: bool) -> None:
        start, self._start = self._start, None
        if start is not None and not has_failed:
            self._pending.append((self._steps.step, start, self._mark()))

    def _mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event
