"""A worker's side of forward steps. Only the host's clock is read: the device is never waited for."""

import time
from collections.abc import Iterator
from contextvars import Token

from otel_llm_inference.capture import launch, place, startup
from otel_llm_inference.capture.patching.hook import Call
from otel_llm_inference.capture.place import Place
from otel_llm_inference.journal.events import BucketUse, StepExecuted


class WorkerSteps:
    """Every worker sees every step in order, so its own count agrees with the scheduler's."""

    def __init__(self, engine: str, rank: int) -> None:
        self.engine = engine
        self.rank = rank
        self.number = 0
        self.is_open = False
        self._start = self._end = self._tokens = 0
        self._place = place.NOWHERE
        self._buckets: list[BucketUse] = []
        self._is_warming = True

    @property
    def where(self) -> tuple[str, int]:
        return self.engine, self.rank

    def warm_again(self) -> None:
        """Until its next step, the worker's compiles are warm-up again."""
        self._is_warming = True
        startup.warm_again()

    def begin(self, tokens: int = 0) -> None:
        if self.is_open:
            self.end()
        if self._is_warming:
            self._is_warming = False
            startup.serving()
        self.number += 1
        self.is_open = True
        self._buckets, self._tokens = [], tokens
        self._place = Place(self.engine, self.rank, self.number, None, self._buckets)
        self._start = self._end = time.monotonic_ns()

    def enter(self) -> Token[Place]:
        """Before one of the calls that make up the open step."""
        return place.current.set(self._place)

    def leave(self, token: Token[Place], ends_step: bool, error: BaseException | None) -> None:
        self._end = time.monotonic_ns()
        place.current.reset(token)
        if ends_step or error is not None:
            self.end(error)

    def during(self, call: Call) -> Iterator[None]:
        """For a step that is one call."""
        token = self.enter()
        yield
        self.leave(token, True, call.error)

    def end(self, error: BaseException | None = None) -> None:
        self.is_open = False
        # Only the type: a step's error message can quote token ids.
        failure = None if error is None else (type(error).__name__, "")
        launch.record(
            StepExecuted(
                self.engine, self.number, self.rank, self._start, self._end, failure, self._buckets, self._tokens
            )
        )
