"""Where the running code is: in which engine and rank, and under which task or step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import context, trace

from otel_llm_inference import native
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import AttributeValue, BucketUse


class Place:
    """The engine, rank, step and task in which some code runs."""

    __slots__ = ("buckets", "engine", "is_plain", "rank", "step", "task")

    def __init__(
        self,
        engine: str | None = None,
        rank: int | None = None,
        step: int | None = None,
        task: "Task | None" = None,
        buckets: list[BucketUse] | None = None,
        is_plain: bool = False,
    ) -> None:
        self.engine, self.rank, self.step, self.task = engine, rank, step, task
        self.buckets = buckets  # the running step's
        self.is_plain = is_plain  # the step is no engine's, so it does not show that warm-up is over


class Task:
    """An open span. Whoever runs inside it may add attributes, or say that it failed."""

    def __init__(self, name: str, ids: SpanIds, attributes: dict[str, AttributeValue], warming: bool) -> None:
        self.name = name
        self.ids = ids
        self.attributes = attributes
        self.warming = warming
        self.error: BaseException | None = None


NOWHERE = Place()
current: ContextVar[Place] = ContextVar("otel_llm_inference.place", default=NOWHERE)
os.register_at_fork(after_in_child=lambda: current.set(NOWHERE))


def here() -> Place:
    found = current.get()
    if found.step is None and native.extension is not None:  # its readers of a step set no variable
        return native.extension.worker_in_step() or found
    return found


@contextmanager
def as_parent(ids: SpanIds) -> Iterator[None]:
    """Make spans that others start in this block children of a span that the reporter will make later."""
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    span = trace.NonRecordingSpan(trace.SpanContext(*ids, is_remote=False, trace_flags=sampled))
    token = context.attach(trace.set_span_in_context(span))
    try:
        yield
    finally:
        context.detach(token)


@contextmanager
def inside(task: Task, engine: str | None, rank: int | None) -> Iterator[None]:
    outer = here()
    token = current.set(Place(engine, rank, outer.step, task, outer.buckets, outer.is_plain))
    try:
        with as_parent(task.ids):
            yield
    finally:
        current.reset(token)
