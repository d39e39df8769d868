"""For checks of source: where the hooks that are applied to live objects land in an unmodified vLLM."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from otel_llm_inference.engines.vllm import dump
from otel_llm_inference.engines.vllm.core import results, scheduler
from otel_llm_inference.engines.vllm.kv_cache import cache, pool
from otel_llm_inference.engines.vllm.serving import server
from otel_llm_inference.engines.vllm.v0 import front_end as v0_front_end
from otel_llm_inference.engines.vllm.v0 import scheduler as v0_scheduler
from otel_llm_inference.engines.vllm.v0 import worker as v0_worker
from otel_llm_inference.engines.vllm.workers import device_timing, runner, worker
from otel_llm_inference.patching.hook import Hook


def _bound(optional: bool, **methods: str) -> list[Hook]:
    """Stand-ins for hooks whose readers are bound methods, which exist only once there is an engine."""
    return [
        Hook(f"vllm.{name.replace('_', '.')}", path, lambda call: None, (), optional) for name, path in methods.items()
    ]


_POOL = [*pool.POOL_HOOKS, *cache.WINDOW_HOOKS, *_bound(True, offload_allocate="get_new_blocks")]
# Optional here, as few engines offload.
_OFFLOAD = _bound(
    True,
    offload_evict="prepare_store",
    offload_store="complete_store",
    offload_remove="_remove_chunk",
    offload_reset="reset_cache",
)
_STREAMED = [replace(*_bound(True, request_chunk="make_request_output"), needs=("finish_reason",))]

# The hook whose reader applies more -> each table that it applies, by the stock class.
_APPLIED_BY = {
    "vllm.worker.init": {
        "vllm.v1.worker.gpu_worker:Worker": [*worker.WORKER_HOOKS, *device_timing.WORKER_HOOKS],
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner": runner.RUNNER_HOOKS,
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner": runner.RUNNER_HOOKS,
        "vllm.v1.executor.ray_utils:RayWorkerWrapper": _bound(True, ray_execute="execute_model_ray"),
    },
    "vllm.scheduler.init": {
        "vllm.v1.core.sched.scheduler:Scheduler": [*scheduler.SCHEDULER_HOOKS, *results.HOOKS],
        "vllm.v1.core.block_pool:BlockPool": _POOL,
        "vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue": pool.QUEUE_HOOKS,
        "vllm.v1.kv_offload.cpu.manager:CPUOffloadingManager": _OFFLOAD,
    },
    "vllm.request.received": {"vllm.v1.engine.output_processor:RequestState": _STREAMED},
    "vllm.dump.start": {"vllm.v1.core.sched.scheduler:Scheduler": dump.SCHEDULER_HOOKS},
    "vllm.v0.worker.init": {
        "vllm.worker.worker:Worker": v0_worker.WORKER_HOOKS,
        "vllm.worker.model_runner:ModelRunner": v0_worker.RUNNER_HOOKS,
    },
    "vllm.v0.engine": {
        "vllm.engine.llm_engine:LLMEngine": [*v0_scheduler.ENGINE_HOOKS, *v0_front_end.ENGINE_HOOKS],
        "vllm.core.scheduler:Scheduler": v0_scheduler.SCHEDULER_HOOKS,
    },
    "vllm.v0.async_engine": {"vllm.engine.async_llm_engine:AsyncLLMEngine": v0_front_end.ASYNC_ENGINE_HOOKS},
}
# The same, where the hooks name their own classes.
_ADDED_BY = {"vllm.server.body": server.MEDIA_HOOKS}


def applied_by(hooks: Sequence[Hook]) -> Iterator[Hook]:
    for first in hooks:
        yield from _ADDED_BY.get(first.name, ())
        for stock_class, table in _APPLIED_BY.get(first.name, {}).items():
            yield from (replace(hook, target=f"{stock_class}.{hook.target}") for hook in table)
