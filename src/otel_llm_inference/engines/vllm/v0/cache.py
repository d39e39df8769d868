"""Reports a V0 engine's KV cache: both pools, and each request's blocks in them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.capture.scheduler.table_listing import Table, TableLister
from otel_llm_inference.engines.vllm.v0.tables import Tables
from otel_llm_inference.journal.events import AttributeValue, BlockPool, BlocksChanged
from otel_llm_inference.schema import attr


def has_blocks(manager: Any) -> bool:
    """Pooling and attention-free models get a placeholder."""
    return not type(manager).__name__.startswith("Placeholder")


def describe_host(manager: Any) -> dict[str, AttributeValue]:
    if not has_blocks(manager):
        return {attr.HOST_TIER_ABSENT: "the model has no KV cache"}
    if not manager.num_total_cpu_blocks:
        return {attr.HOST_TIER_ABSENT: "there is no swap space"}
    return {attr.HOST_TIER: "swap", attr.HOST_BLOCKS: manager.num_total_cpu_blocks}


def _table(parts: Sequence[Tables], request: str) -> Table:
    return [blocks for part in parts for blocks in part.held.get(request, ((), ()))]


class CacheWatch:
    """With pipeline parallelism the engine splits its blocks among several managers. They are summed."""

    def __init__(self, managers: Sequence[Any], groups: Mapping[int, Any], recorder: SchedulerRecorder) -> None:
        self._recorder = recorder
        self._groups = groups
        self._parts = [Tables(manager) for manager in managers]
        self._has_host = bool(managers[0].num_total_cpu_blocks)
        self._to_host = self._to_device = 0
        self._lister = TableLister(recorder, partial(_table, self._parts))
        pools = [BlockPool("device"), BlockPool("host")] * len(managers)
        recorder.describe_tables(pools, list(range(len(pools))))

    def scheduled(self, outputs: Any) -> None:
        self._to_host += len(outputs.blocks_to_swap_out)
        self._to_device += len(outputs.blocks_to_swap_in)

    def device_blocks(self) -> dict[str, int]:
        for part in self._parts:
            part.refresh(self._groups)
        return {request: len(device) for part in self._parts for request, (device, _) in part.held.items()}

    def snapshot(self) -> BlocksChanged:
        return self._lister.snapshot(request for part in self._parts for request in part.held)

    def report(self) -> None:
        for part in self._parts:
            part.refresh(self._groups)
            if part.changed or part.grown:
                self._recorder.blocks(self._take_changes(part))
        self._lister.list_slice()
        active, cached, free, reserved = self._pool("device")
        self._recorder.pool("device", active, cached, free, reserved)
        self._recorder.fill(bool(active), lambda: sum(part.empty_blocks() for part in self._parts))
        if self._has_host:
            self._recorder.pool("host", *self._pool("host"))
            self._recorder.moved(self._to_host, self._to_device)

    def _take_changes(self, part: Tables) -> BlocksChanged:
        at, groups = 2 * self._parts.index(part), range(2 * len(self._parts))
        grown = {id: [blocks if group == at else () for group in groups] for id, blocks in part.grown.items()}
        tables, sizes = self._lister.changed(part.changed)
        part.changed, part.grown = set(), {}
        return BlocksChanged(self._recorder.engine, grown, tables, sizes=sizes)

    def _pool(self, tier: str) -> tuple[int, int, int, int]:
        active, cached, free, reserved = map(sum, zip(*(part.pool(tier) for part in self._parts), strict=True))
        return active, cached, free, reserved
