"""Names a V0 engine alike in each of its processes."""

import sys
from collections.abc import Mapping
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture import startup
from otel_llm_inference.engines.vllm.identity import version
from otel_llm_inference.journal.events import EngineSeen


def is_in_use() -> bool:
    """A wheel with both engines builds its V1 engine and workers through some of V0's names."""
    return not getattr(sys.modules.get("vllm.envs"), "VLLM_USE_V1", False)


def starting() -> str:
    """The key of the engine that is starting. Older releases have no id that all of its processes share."""
    return f"{startup.begin().trace_id:032x}"[:12]


def introduce(model_config: Any) -> str:
    key = starting()
    launch.describe(EngineSeen(key, key, "vllm", version(), str(model_config.served_model_name)))
    return key


def config_in(arguments: Mapping[str, Any], part: str) -> Any:
    """The parts of the configuration were passed one by one until 0.6.4."""
    return getattr(arguments["vllm_config"], part) if "vllm_config" in arguments else arguments[part]
