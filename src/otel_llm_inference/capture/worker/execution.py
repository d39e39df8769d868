"""A worker's side of forward steps. Only the host's clock is read: the device is never waited for."""

import time
from collections.abc import Iterator
from contextvars import Token

from otel_llm_inference import launch, native
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.place import Place
from otel_llm_inference.capture.worker import gpu, thread_pool
from otel_llm_inference.journal.events import BucketUse, StepExecuted
from otel_llm_inference.patching import errors
from otel_llm_inference.patching.hook import Call


class WorkerSteps(Place):
    """Every worker sees every step in order, so its own count agrees with the scheduler's.

    During a step it is the current place.
    """

    __slots__ = ("ended", "is_open", "is_warming", "started", "tokens")
    engine: str
    rank: int
    step: int
    buckets: list[BucketUse]

    def __init__(self, engine: str, rank: int) -> None:
        super().__init__(engine, rank, 0, None, [])
        self.is_open, self.is_warming = False, True
        self.started = self.ended = self.tokens = 0

    @property
    def where(self) -> tuple[str, int]:
        return self.engine, self.rank

    def warm_again(self) -> None:
        """Until its next step, the worker's compiles are warm-up again."""
        self.is_warming = True
        startup.warm_again()

    def begin(self, tokens: int = 0) -> None:
        if self.is_open:
            self.end()
        if self.is_warming:
            self.is_warming = False
            startup.serving()
            gpu.describe(self.engine, self.rank)
            thread_pool.describe(self.engine)
        self.step += 1
        self.is_open, self.buckets, self.tokens = True, [], tokens
        self.started = self.ended = time.monotonic_ns()

    def enter(self) -> Token[Place]:
        """Before one of the calls that make up the open step."""
        return place.current.set(self)

    def leave(self, token: Token[Place], ends_step: bool, error: BaseException | None) -> None:
        self.ended = time.monotonic_ns()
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
        failure = None if error is None else errors.while_serving(error)
        launch.record(
            StepExecuted(
                self.engine, self.step, self.rank, self.started, self.ended, failure, self.buckets, self.tokens
            )
        )


def enter_step(steps: WorkerSteps, tokens: int) -> Token[Place]:
    """For a step that is one call of a hot method. The extension has a twin of this and of `leave_step`."""
    steps.begin(tokens)
    return steps.enter()


def leave_step(steps: WorkerSteps, entered: Token[Place], error: BaseException | None) -> None:
    steps.leave(entered, True, error)


if native.extension is not None:
    native.extension.bind_steps(WorkerSteps, StepExecuted.__struct_config__.tag, enter_step, leave_step)
