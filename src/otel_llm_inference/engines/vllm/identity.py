"""Names an engine alike in each of its processes, and a request as its client knows it."""

import re
import sys
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.facts import EngineSeen

# These endpoints give each prompt of a call the response's id plus the prompt's number.
_NUMBERED = re.compile(r"((?:cmpl|embd|pooling|classify|score)-.+)-\d+", re.DOTALL)


def introduce(config: Any) -> str:
    """Tell the reporter of the engine that has this configuration, and return its key."""
    instance = str(config.instance_id).partition("_dp")[0]  # Ray appends the data-parallel rank
    parallel = config.parallel_config
    rank = getattr(parallel, "data_parallel_index", None) or getattr(parallel, "data_parallel_rank", 0)
    key = f"{instance}.{rank}" if rank else instance
    launch.describe(EngineSeen(key, instance, "vllm", version(), str(config.model_config.served_model_name), rank))
    return key


def version() -> str:
    return str(getattr(sys.modules["vllm"], "__version__", "unknown"))


def response_id(request: str) -> str:
    numbered = _NUMBERED.fullmatch(request)
    return numbered[1] if numbered else request
