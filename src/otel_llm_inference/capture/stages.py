"""Readers that make a call a span of start-up, for the worker that this process is."""

from collections.abc import Callable

from otel_llm_inference.capture import startup
from otel_llm_inference.capture.place import Task
from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.patching.hook import Around, Call


def timed(name: str, describe: Callable[[Task, Call], None] | None = None) -> Callable[[Call], Around]:
    """`describe` adds to the span once the call has succeeded."""

    def reader(call: Call) -> Around:
        with startup.task(name, compiles.home.engine, compiles.home.rank) as task:
            yield
            task.error = call.error
            if describe is not None and call.error is None:
                describe(task, call)

    return reader
