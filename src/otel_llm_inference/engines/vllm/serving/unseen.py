"""`vllm serve` with no Python API server of its own: behind the Rust front end, or headless.

The process that starts the engine cores then says that they serve clients, and when they are asked to stop.
"""

import sys
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.journal.events import EngineDescribed, EngineStopping
from otel_llm_inference.patching.hook import Call, Hook

_front_end: str | None = None
_engine: str | None = None


def _run_headless(call: Call) -> None:
    global _front_end
    _front_end = "remote"


def _run_servers(call: Call) -> None:
    global _front_end
    if getattr(sys.modules["vllm.envs"], "VLLM_USE_RUST_FRONTEND", False):
        _front_end = "rust"


def configured(config: Any) -> None:
    global _engine
    # A further node of one engine has only workers, and the first node has its server.
    if _front_end is not None and not getattr(config.parallel_config, "node_rank_within_dp", 0):
        _engine = identity.introduce(config)
        launch.describe(EngineDescribed(_engine, "server", {"front_end": _front_end}))


def _shut_down(call: Call) -> None:
    """On a signal it kills its cores at once by default, in the middle of a step or not."""
    if _engine is not None and isinstance(sys.exception(), SystemExit | KeyboardInterrupt):
        launch.record(EngineStopping(_engine, None))


_SERVE = "vllm.entrypoints.cli.serve"
HOOKS = [
    Hook("vllm.unseen_server.headless", f"{_SERVE}:run_headless", _run_headless, optional=True),
    Hook("vllm.unseen_server.rust", f"{_SERVE}:run_multi_api_server", _run_servers, optional=True),
    Hook("vllm.unseen_server.stop", "vllm.v1.engine.utils:CoreEngineProcManager.shutdown", _shut_down, optional=True),
]
