"""Names an engine alike in each of its processes."""

import os
import sys
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.journal.events import EngineSeen

# Each of several API servers makes a configuration of its own, and so a new instance id.
SERVED_VARIABLE = "_OTEL_LLM_INFERENCE_SERVED_INSTANCE"
_served = os.environ.get(SERVED_VARIABLE)


def place_of(config: Any) -> tuple[str, int]:
    """The engine's instance and its data-parallel rank."""
    instance = _served or str(config.instance_id).partition("_dp")[0]  # Ray appends the data-parallel rank
    parallel = config.parallel_config
    rank = getattr(parallel, "data_parallel_index", None) or getattr(parallel, "data_parallel_rank", 0)
    return instance, int(rank)


def introduce(config: Any) -> str:
    """Record the engine that has this configuration, and return its key."""
    instance, rank = place_of(config)
    key = f"{instance}.{rank}" if rank else instance
    launch.describe(EngineSeen(key, instance, "vllm", version(), str(config.model_config.served_model_name), rank))
    return key


def instance_of(key: str) -> str:
    return key.partition(".")[0]


def version() -> str:
    return str(getattr(sys.modules["vllm"], "__version__", "unknown"))
