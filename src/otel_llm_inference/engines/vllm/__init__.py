"""vLLM. The hooks sit on what all workers share, so a plugin that we have never seen is covered too."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from otel_llm_inference.capture import input_dump
from otel_llm_inference.engines.vllm import dump, own_tracing, start
from otel_llm_inference.engines.vllm.core import disaggregation, scheduler
from otel_llm_inference.engines.vllm.serving import blocking, front_end, responses, server, unseen
from otel_llm_inference.engines.vllm.workers import worker
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.imports import release_of

HOOKS = [
    *start.HOOKS,
    *own_tracing.HOOKS,
    *responses.HOOKS,
    *server.HOOKS,
    *unseen.HOOKS,
    *front_end.HOOKS,
    blocking.hook("vllm.blocking_call", front_end.engine_of),
    *scheduler.HOOKS,
    *worker.HOOKS,
    *disaggregation.HOOKS,
]
FIRST_SUPPORTED_V1 = (0, 10)
# Where earlier V1 releases keep a hook's target, with the same parameters and meaning. The newest comes first.
EARLIER_TARGETS = {
    "vllm.server": ["vllm.entrypoints.openai.api_server:setup_server"],
    "vllm.server.application": ["vllm.entrypoints.openai.api_server:build_app"],
    "vllm.response.base_id": [
        "vllm.entrypoints.openai.engine.serving:OpenAIServing._base_request_id",
        "vllm.entrypoints.openai.serving_engine:OpenAIServing._base_request_id",
    ],
}


def hooks_for(package: Any) -> list[Hook]:
    """`HOOKS` is for V1. V0 is recognised by its files, since a fork's version number can be anything."""
    v1 = [*_with_installed_targets(package.__path__, HOOKS), *input_dump.if_on(dump.HOOKS)]
    if not any(Path(folder, "core", "scheduler.py").exists() for folder in package.__path__):
        return v1
    from otel_llm_inference.engines.vllm import v0 as v0

    if release_of(package) < FIRST_SUPPORTED_V1:
        return [*v0.HOOKS, *v0.EARLY_V1_HOOKS, *input_dump.if_on(dump.V0_HOOKS + dump.EARLY_V1_HOOKS)]
    return [*v0.HOOKS, *input_dump.if_on(dump.V0_HOOKS), *([] if os.environ.get("VLLM_USE_V1") == "0" else v1)]


def later_hooks(hooks: list[Hook]) -> list[Hook]:
    """For `doctor`: those that `hooks` apply to live objects, aimed at the stock classes."""
    from otel_llm_inference.engines.vllm import stock_classes

    return list(stock_classes.applied_by(hooks))


def _with_installed_targets(folders: Sequence[str], hooks: list[Hook]) -> list[Hook]:
    """Each hook with the newest of its targets whose module is in this installation."""

    def is_there(target: str) -> bool:
        _, *parts = target.partition(":")[0].split(".")
        return any(Path(folder, *parts).with_suffix(".py").exists() for folder in folders)

    return [
        replace(hook, target=next(filter(is_there, [hook.target, *EARLIER_TARGETS[hook.name]]), hook.target))
        if hook.name in EARLIER_TARGETS
        else hook
        for hook in hooks
    ]
