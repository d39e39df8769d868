"""Executors: which ranks are on this host, and what those that Ray starts need in order to report."""

import sys
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture import startup
from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.journal.events import EngineDescribed
from otel_llm_inference.launch import ray_variables
from otel_llm_inference.patching.hook import Around, Call, Hook


def _ranks_here(executor: Any) -> list[int] | None:
    """None for an executor that we do not know."""
    kinds = {kind.__name__ for kind in type(executor).__mro__}
    if not kinds.isdisjoint({"RayExecutorV2", "RayDistributedExecutor"}):
        ray = sys.modules["ray"]
        node = ray.get_runtime_context().get_node_id()
        if "RayExecutorV2" in kinds:
            return [handle.rank for handle in executor.ray_worker_handles if handle.node_id == node]
        # The compiled-graph executor keeps no nodes, but gives its own the lowest ranks.
        table = ray.util.placement_group_table(executor.parallel_config.placement_group)
        device = sys.modules["vllm.platforms"].current_platform.ray_device_key
        nodes = [table["bundles_to_node_id"][at] for at, bundle in table["bundles"].items() if bundle.get(device)]
        return list(range(nodes.count(node))) if len(nodes) == len(executor.workers) else None
    return [handle.rank for handle in executor.workers] if "MultiprocExecutor" in kinds else None


def _started(call: Call) -> Around:
    yield from startup.part(call)  # a headless node has nothing else above its workers, to give them one launch
    if call.error is None and (here := _ranks_here(call.instance)) is not None:
        config = call.instance.vllm_config
        elsewhere = [rank for rank in range(config.parallel_config.world_size) if rank not in here]
        launch.describe(EngineDescribed(identity.introduce(config), "ranks", {"here": here, "elsewhere": elsewhere}))


def _make_actors(call: Call) -> Around:
    with ray_variables.packed():
        yield


def _make_engine_actors(call: Call) -> Around:
    yield from _make_actors(call)
    if call.error is None:
        is_local = call.instance.placement_group_is_local
        here = [rank for rank, local in enumerate(is_local) if local]
        places = {"here": here, "elsewhere": [rank for rank in range(len(is_local)) if rank not in here]}
        launch.describe(EngineDescribed(identity.introduce(call["vllm_config"]), "engines", places))


HOOKS = [
    Hook("vllm.executor", "vllm.v1.executor.abstract:Executor.__init__", _started),
    Hook(
        "vllm.ray.engines",
        "vllm.v1.engine.utils:CoreEngineActorManager.__init__",
        _make_engine_actors,
        ("vllm_config",),
        optional=True,
    ),
    Hook(
        "vllm.ray.workers",
        "vllm.v1.executor.ray_executor:RayDistributedExecutor._init_workers_ray",
        _make_actors,
        optional=True,
    ),
]
