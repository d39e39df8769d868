"""transformers: continuous batching, `generate()` and `transformers serve`."""

from typing import Any

from otel_llm_inference.capture import input_dump
from otel_llm_inference.engines.transformers import dump, generate, lanes, manager, scheduler, serve, start
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.imports import release_of

HOOKS = [*start.HOOKS, *manager.HOOKS, *scheduler.HOOKS, *generate.HOOKS, *serve.HOOKS]
FIRST_SUPPORTED = (5, 19)


def hooks_for(package: Any) -> list[Hook]:
    """An older release gets no hooks and no warning: most often it is only there for another engine."""
    lanes.forget()  # instrumentation is starting afresh, with a reporter that knows none of them
    if release_of(package) < FIRST_SUPPORTED:
        return input_dump.if_on(dump.GENERATE_HOOKS)
    return [*HOOKS, *input_dump.if_on(dump.HOOKS)]
