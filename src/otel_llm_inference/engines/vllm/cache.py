"""Reports a V1 scheduler's KV cache: its pools, and each request's blocks on both tiers."""

from itertools import compress
from typing import Any

from otel_llm_inference.capture.fill import Fill
from otel_llm_inference.capture.patching.guard import guard
from otel_llm_inference.capture.scheduling import SchedulerProbe
from otel_llm_inference.engines.vllm import offload
from otel_llm_inference.engines.vllm.host_copies import HostCopies
from otel_llm_inference.engines.vllm.pool import PoolCount
from otel_llm_inference.engines.vllm.tables import Tables

_host_guard = guard("vllm.kv_cache.host")


class CacheWatch:
    def __init__(self, scheduler: Any, probe: SchedulerProbe) -> None:
        self._probe = probe
        self._requests = scheduler.requests
        self._tables = Tables(scheduler)
        self._pool = PoolCount(scheduler.kv_cache_manager.block_pool, self._tables.ledger.changed_blocks)
        tier = offload.find_tier(scheduler)
        self._host = None if isinstance(tier, str) else _host_guard.run(HostCopies, tier)
        self._fill = Fill()

    def scheduled(self, output: Any, joined: list[str]) -> None:
        if joined:
            self._tables.stale.update(joined)
        running = output.scheduled_cached_reqs
        if any(running.new_block_ids):
            self._tables.grew(list(compress(running.req_ids, running.new_block_ids)))
        if self._host is not None:
            _host_guard.run(self._host.scheduled, [self._requests[id] for id in joined], output.kv_connector_metadata)

    def before_preempting(self, request: str) -> dict[str, int]:
        sizes = self._tables.sizes()
        self._tables.stale.add(request)
        return sizes

    def loads_failed(self, requests: set[str]) -> None:
        """In one step, and in no batch, these may give up their blocks and get others for another try."""
        self._tables.stale |= requests

    def finished(self, request: str) -> None:
        self._tables.stale.add(request)
        if self._host is not None:
            self._host.forget(request)

    def restate_all(self) -> None:
        """Those with no blocks too: the reporter may have missed that they let go of them."""
        self._tables.ledger.changed_requests.update(self._requests)

    def reread(self) -> None:
        """For when a change may have gone unseen, as a hook is off."""
        self._tables.stale.update(self._requests)
        if self._host is not None:
            for request in self._host.counts.keys() - self._requests.keys():
                self._host.forget(request)

    def report(self) -> None:
        if not self._tables.exist:
            return
        self._tables.refresh()
        ledger, host = self._tables.ledger, self._host
        if host is not None:
            _host_guard.run(self._report_host, host)
        if ledger.changed_requests:
            self._probe.holdings(ledger.take_changes(host.counts if host is not None else {}))
        active, cached, free, reserved = self._pool.count(ledger.in_use)
        self._probe.pool(
            "device", active, cached, free, reserved, self._fill.read(bool(ledger.in_use), self._tables.fill)
        )

    def _report_host(self, host: HostCopies) -> None:
        self._tables.ledger.changed_requests |= host.refresh()
        self._probe.pool("host", *host.tier.count())
        self._probe.moved(host.to_host, host.to_device)
