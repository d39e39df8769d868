"""The KV cache counted the slow way, block by block, with no help from the product."""

from collections import Counter

from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.kv_offload.base import make_offload_key

STATES = "active", "cached", "free", "reserved"


def tables(scheduler):
    """Request -> the share of each of its blocks that it has filled."""
    held = {}
    for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
        for id, blocks in manager.req_to_blocks.items():
            filled = scheduler.requests[id].num_computed_tokens / manager.block_size
            for at, block in enumerate(blocks):
                if not block.is_null:
                    held.setdefault(id, {})[block.block_id] = min(1, max(0, filled - at))
    return held


def fill(held):
    shares = {}
    for blocks in held.values():
        for block, share in blocks.items():
            shares[block] = max(share, shares.get(block, 0))
    return sum(shares.values()) / len(shares) if shares else None


def shared(held):
    holders = Counter(block for blocks in held.values() for block in blocks)
    return {id: sum(holders[block] > 1 for block in blocks) for id, blocks in held.items()}


def pool_states(pool):
    return Counter(
        "reserved" if block.is_null else "active" if block.ref_cnt else "free" if block.block_hash is None else "cached"
        for block in pool.blocks
    )


class NativeHost:
    def __init__(self, scheduler, case):
        self._manager = scheduler.connector.connector_scheduler.manager
        self._groups = len(set(case.windows))
        self._chunk_blocks = 2 if case.connector == "native in chunks" else 1
        self._capacity = case.host_blocks

    def _keys(self, request):
        last_hashes = list(request.block_hashes)[self._chunk_blocks - 1 :: self._chunk_blocks]
        return {make_offload_key(hash, group) for hash in last_hashes for group in range(self._groups)}

    def _chunks(self, keys):
        return [chunk for chunk in map(self._manager._policy.get, keys) if chunk is not None]

    def copies(self, request):
        return self._chunk_blocks * sum(chunk.is_ready for chunk in self._chunks(self._keys(request)))

    def states(self, every_request):
        states = Counter()
        for chunk in self._chunks(set().union(*map(self._keys, every_request))):
            states["active" if chunk.ref_cnt else "cached"] += self._chunk_blocks
        states["free"] = self._capacity - states.total()
        return states


class SimpleHost:
    def __init__(self, scheduler, case):
        self._pool = scheduler.connector.scheduler_manager.cpu_block_pool
        self._groups = len(set(case.windows))

    def copies(self, request):
        keys = {make_block_hash_with_group_id(hash, at) for hash in request.block_hashes for at in range(self._groups)}
        return len(keys & {block.block_hash for block in self._pool.blocks})

    def states(self, _):
        return pool_states(self._pool)


def host_of(scheduler, case):
    kinds = {"native": NativeHost, "simple": SimpleHost if case.prefix_caching else None}
    kind = kinds.get(str(case.connector).split()[0])
    return kind and kind(scheduler, case)
