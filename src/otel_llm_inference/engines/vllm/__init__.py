"""vLLM. The hooks sit on what all workers share, so a plugin that we have never seen is covered too."""

import os
from pathlib import Path
from typing import Any

from otel_llm_inference.capture import input_dump
from otel_llm_inference.engines.vllm import (
    disaggregation,
    dump,
    front_end,
    moved,
    own_tracing,
    responses,
    scheduler,
    server,
    start,
    worker,
)
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.imports import release_of

HOOKS = [
    *start.HOOKS,
    *own_tracing.HOOKS,
    *responses.HOOKS,
    *server.HOOKS,
    *front_end.HOOKS,
    *scheduler.HOOKS,
    *worker.HOOKS,
    *disaggregation.HOOKS,
]
FIRST_SUPPORTED_V1 = (0, 10)


def hooks_for(package: Any) -> list[Hook]:
    """`HOOKS` is for V1. V0 is recognised by its files, since a fork's version number can be anything."""
    v1 = [*moved.aimed_at(package.__path__, HOOKS), *input_dump.if_on(dump.HOOKS)]
    if not any(Path(folder, "core", "scheduler.py").exists() for folder in package.__path__):
        return v1
    from otel_llm_inference.engines import vllm_v0 as v0
    from otel_llm_inference.engines.vllm_v0 import early_v1

    if release_of(package) < FIRST_SUPPORTED_V1:
        return [*v0.HOOKS, *early_v1.HOOKS, *input_dump.if_on(dump.V0_HOOKS + dump.EARLY_V1_HOOKS)]
    return [*v0.HOOKS, *input_dump.if_on(dump.V0_HOOKS), *([] if os.environ.get("VLLM_USE_V1") == "0" else v1)]


def later_hooks(hooks: list[Hook]) -> list[Hook]:
    """For `doctor`: those that `hooks` apply to live objects, aimed at the stock classes."""
    from otel_llm_inference.engines.vllm import stock_classes

    return list(stock_classes.applied_by(hooks))
