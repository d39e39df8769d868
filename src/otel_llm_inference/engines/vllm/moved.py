"""Targets that earlier V1 releases keep elsewhere, with the same parameters and meaning."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from otel_llm_inference.patching.hook import Hook

# A hook's name -> its earlier targets, newest first.
EARLIER = {
    "vllm.server": ["vllm.entrypoints.openai.api_server:setup_server"],
    "vllm.server.application": ["vllm.entrypoints.openai.api_server:build_app"],
    "vllm.response.base_id": [
        "vllm.entrypoints.openai.engine.serving:OpenAIServing._base_request_id",
        "vllm.entrypoints.openai.serving_engine:OpenAIServing._base_request_id",
    ],
}


def aimed_at(folders: Sequence[str], hooks: list[Hook]) -> list[Hook]:
    """Each hook with the newest of its targets whose module is in this installation."""

    def is_there(target: str) -> bool:
        _, *parts = target.partition(":")[0].split(".")
        return any(Path(folder, *parts).with_suffix(".py").exists() for folder in folders)

    return [
        replace(hook, target=next(filter(is_there, [hook.target, *EARLIER[hook.name]]), hook.target))
        if hook.name in EARLIER
        else hook
        for hook in hooks
    ]
