"""The two V1 connectors that keep KV blocks in host memory, read through one interface."""

from typing import Any

from otel_llm_inference.engines.vllm.kv_cache.pool import PoolCount
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr


class NativeTier:
    """`--kv-offloading-size`. Its manager counts chunks of one or more blocks."""

    def __init__(self, offloader: Any) -> None:
        self._manager, config = offloader.manager, offloader.config
        self.blocks_per_copy: int = config.blocks_per_chunk
        self.capacity: int = self._manager._num_chunks * self.blocks_per_copy
        self.strides = [(group.group_idx, group.hashes_per_chunk) for group in config.kv_group_configs]
        self.changed_keys: set[bytes] = set()
        self.was_reset = False

    def watch(self) -> None:
        hooks = [
            Hook("vllm.offload.evict", "prepare_store", self._made_room),
            Hook("vllm.offload.store", "complete_store", self._stored),
            Hook("vllm.offload.remove", "_remove_chunk", self._removed, optional=True),
            Hook("vllm.offload.reset", "reset_cache", self._reset, optional=True),
        ]
        patcher.apply_to_object(self._manager, hooks)

    def _made_room(self, call: Call) -> Around:
        yield
        if call.result is not None:
            self.changed_keys.update(call.result.evicted_keys)

    def _stored(self, call: Call) -> None:
        self.changed_keys.update(call.first)

    def _removed(self, call: Call) -> None:
        """From vLLM 0.36 a request's hints can drop copies that nothing has evicted."""
        self.changed_keys.add(call.first)

    def _reset(self, call: Call) -> None:
        self.was_reset = True

    def has(self, key: bytes) -> bool:
        chunk = self._manager._policy.get(key)  # the manager's own lookup would count as a use
        return chunk is not None and bool(chunk.is_ready)

    def count(self) -> tuple[int, int, int, int]:
        manager, size = self._manager, self.blocks_per_copy
        used = (manager._num_allocated_chunks - len(manager._free_list)) * size
        cached = manager._num_evictable_cache_chunks * size
        return used - cached, cached, self.capacity - used, 0

    def moved(self, orders: Any) -> tuple[int, int]:
        return (
            sum(len(job.src_spec.block_ids) for job in orders.store_jobs.values()),
            sum(len(job.dst_spec.block_ids) for job in orders.load_jobs.values()),
        )


class SimpleTier:
    """The simple CPU offload connector, whose host memory is a second block pool."""

    blocks_per_copy = 1

    def __init__(self, offloader: Any) -> None:
        self._pool = offloader.cpu_block_pool
        self.capacity: int = self._pool.num_gpu_blocks
        self.strides = [(at, size // offloader.hash_block_size) for at, size in enumerate(offloader.group_block_sizes)]
        self.changed_keys: set[bytes] = set()
        self.was_reset = False

    def watch(self) -> None:
        self._count = PoolCount(self._pool)
        hooks = [
            Hook("vllm.offload.allocate", "get_new_blocks", self._allocated),
            Hook("vllm.offload.reset", "reset_prefix_cache", self._reset),
        ]
        patcher.apply_to_object(self._pool, hooks)
        self._watch_index()

    def _watch_index(self) -> None:
        hooks = [Hook("vllm.offload.store", "insert", self._changed), Hook("vllm.offload.evict", "pop", self._changed)]
        patcher.apply_to_object(self._pool.cached_block_hash_to_block, hooks)

    def _allocated(self, call: Call) -> Around:
        yield
        self._count.suspects += call.result or ()

    def _changed(self, call: Call) -> None:
        self.changed_keys.add(call.first)

    def _reset(self, call: Call) -> Around:
        index = self._pool.cached_block_hash_to_block
        yield
        self.was_reset |= bool(call.result)  # it refuses while a copy is under way
        if self._pool.cached_block_hash_to_block is not index:  # vLLM 0.32 makes a new one
            self._watch_index()

    def has(self, key: bytes) -> bool:
        return self._pool.cached_block_hash_to_block.get_one_block(key) is not None

    def count(self) -> tuple[int, int, int, int]:
        return self._count.count()

    def moved(self, orders: Any) -> tuple[int, int]:
        return len(orders.store_gpu_blocks), len(orders.load_gpu_blocks)


HostTier = NativeTier | SimpleTier


def find_tier(scheduler: Any) -> HostTier | str:
    """The host tier, or why there is none to report."""
    connector = getattr(scheduler, "connector", None)
    name = type(connector).__name__
    if connector is None:
        return "no KV connector is configured: a preempted request is recomputed"
    try:
        if name == "OffloadingConnector":
            return NativeTier(connector.connector_scheduler)
        if name != "SimpleCPUOffloadConnector":
            return f"the connector {name} is not one that we can read"
        if connector.scheduler_manager is None:
            return f"{name} is off, since prefix caching is"
        if str(getattr(connector.scheduler_manager, "kv_event_medium", "CPU")).upper() != "CPU":
            return f"{name} keeps its blocks on disk"
        return SimpleTier(connector.scheduler_manager)
    except AttributeError as error:
        return f"{name} has a manager that we cannot read: {error}"


def describe(scheduler: Any) -> dict[str, AttributeValue]:
    tier = find_tier(scheduler)
    if isinstance(tier, str):
        return {attr.HOST_TIER_ABSENT: tier}
    return {attr.HOST_TIER: type(scheduler.connector).__name__, attr.HOST_BLOCKS: tier.capacity}
