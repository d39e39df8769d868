"""How many of each request's blocks have a copy on the host.

V1 does not move a request to the host. It keeps copies of full blocks there, found by their content's hash.
"""

from collections.abc import Iterable, Mapping
from itertools import compress, filterfalse
from operator import attrgetter, ne
from typing import Any

from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.engines.vllm.kv_cache.offload import HostTier

_hashes = attrgetter("block_hashes")


class HostCopies:
    """The count of each request's blocks that have a copy on the host."""

    def __init__(self, tier: HostTier) -> None:
        self.tier = tier
        self.counts: dict[str, int] = {}
        self._to_host = self._to_device = 0
        self._recorded: object = None  # the pool's count and the two totals
        self._requests: dict[str, Any] = {}
        self._hashes_seen: dict[str, int] = {}  # in the same order as `_requests`
        self._keys: dict[str, list[bytes]] = {}
        self._wanted_by: dict[bytes, set[str]] = {}
        self._present: set[bytes] = set()  # among the wanted
        self._changed: dict[str, int] = {}
        tier.watch()

    def read(
        self, recorder: SchedulerRecorder, live: Mapping[str, Any], joined: Iterable[str], output: Any
    ) -> dict[str, int]:
        """Return the counts that have changed. `output` is that of the step just scheduled, if there is one."""
        tier = self.tier
        if tier.was_reset or tier.changed_keys:
            self._recheck_changed()
        if joined:
            self._follow(live, joined)
        if output is None:  # a request ends, or gains hashes, with a step's result
            self._catch_up(live)
        elif (orders := output.kv_connector_metadata) is not None:
            to_host, to_device = tier.moved(orders)
            self._to_host += to_host
            self._to_device += to_device
        if (now := (tier.count(), self._to_host, self._to_device)) != self._recorded:
            self._recorded = now
            recorder.pool("host", *now[0])
            recorder.moved(self._to_host, self._to_device)
        changed, self._changed = self._changed, {}
        return changed

    def _follow(self, live: Mapping[str, Any], joined: Iterable[str]) -> None:
        for id in joined:
            if self._requests.get(id) is not live[id]:
                self.forget(id)
                self._requests[id], self._hashes_seen[id], self._keys[id], self.counts[id] = live[id], 0, [], 0
            self._add_keys(id)

    def _catch_up(self, live: Mapping[str, Any]) -> None:
        for id in [*filterfalse(live.__contains__, self._requests)]:
            self.forget(id)
        lengths = map(len, map(_hashes, self._requests.values()))
        for id in [*compress(self._requests, map(ne, lengths, self._hashes_seen.values()))]:
            self._add_keys(id)

    def forget(self, request: str) -> None:
        if self._requests.pop(request, None) is None:
            return
        del self._hashes_seen[request], self.counts[request]
        self._changed[request] = 0
        for key in self._keys.pop(request):
            self._wanted_by[key].remove(request)
            if not self._wanted_by[key]:
                del self._wanted_by[key]
                self._present.discard(key)

    def _recheck_changed(self) -> None:
        tier = self.tier
        if tier.was_reset:  # whatever it has stored since then is among its changed keys
            tier.was_reset, self._present = False, set()
            self.counts = dict.fromkeys(self.counts, 0)
            self._changed |= self.counts
        for key in self._wanted_by.keys() & tier.changed_keys:
            self._recheck(key)
        tier.changed_keys.clear()

    def _add_keys(self, request: str) -> None:
        hashes, seen = self._requests[request].block_hashes, self._hashes_seen[request]
        self._hashes_seen[request] = len(hashes)
        for group, stride in self.tier.strides:
            # A copy is found by the last hash that it covers, followed by its group's number.
            for hash in hashes[seen // stride * stride + stride - 1 :: stride]:
                key = hash + group.to_bytes(4)
                sharers = self._wanted_by.setdefault(key, set())
                if request not in sharers:
                    self._keys[request].append(key)
                    sharers.add(request)
                    if key in self._present:
                        self._count([request], 1)
                    else:
                        self._recheck(key)

    def _recheck(self, key: bytes) -> None:
        is_there = self.tier.has(key)
        if is_there != (key in self._present):
            self._present ^= {key}
            self._count(self._wanted_by[key], 1 if is_there else -1)

    def _count(self, requests: Iterable[str], copies: int) -> None:
        for request in requests:
            self.counts[request] += copies * self.tier.blocks_per_copy
            self._changed[request] = self.counts[request]
