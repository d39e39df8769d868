"""Reports a V0 engine's KV cache: both pools, and each request's blocks in them."""

from collections.abc import Mapping, Sequence
from typing import Any

from otel_llm_inference.capture.fill import Fill
from otel_llm_inference.capture.scheduling import SchedulerProbe
from otel_llm_inference.engines.vllm_v0.tables import Tables
from otel_llm_inference.journal.events import AttributeValue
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


class CacheWatch:
    """With pipeline parallelism the engine splits its blocks among several managers. They are summed."""

    def __init__(self, managers: Sequence[Any], groups: Mapping[int, Any], probe: SchedulerProbe) -> None:
        self._probe = probe
        self._groups = groups
        self._parts = [Tables(manager) for manager in managers]
        self._has_host = bool(managers[0].num_total_cpu_blocks)
        self._to_host = self._to_device = 0
        self._fill = Fill()

    def scheduled(self, outputs: Any) -> None:
        self._to_host += len(outputs.blocks_to_swap_out)
        self._to_device += len(outputs.blocks_to_swap_in)

    def device_blocks(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for part in self._parts:
            part.refresh(self._groups)
            sizes.update(zip(part.device.held, map(len, part.device.held.values()), strict=True))
        return sizes

    def restate_all(self) -> None:
        for part in self._parts:
            part.device.changed_requests.update(part.device.held)

    def report(self) -> None:
        for part in self._parts:
            part.refresh(self._groups)
            if changes := part.take_changes():
                self._probe.holdings(changes)
        active, cached, free, reserved = self._pool("device")
        fill = self._fill.read(bool(active), lambda: 1 - sum(part.empty_blocks() for part in self._parts) / active)
        self._probe.pool("device", active, cached, free, reserved, fill)
        if self._has_host:
            self._probe.pool("host", *self._pool("host"))
            self._probe.moved(self._to_host, self._to_device)

    def _pool(self, tier: str) -> tuple[int, int, int, int]:
        active, cached, free, reserved = map(sum, zip(*(part.pool(tier) for part in self._parts), strict=True))
        return active, cached, free, reserved
