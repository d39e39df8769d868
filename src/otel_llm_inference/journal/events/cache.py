"""The KV cache."""

from collections.abc import Mapping, Sequence

from otel_llm_inference.journal.events.base import Event, LastingEvent


class BlockSized(LastingEvent):
    engine: str
    bytes: int  # of one block, summed over the engine's ranks


class PoolChanged(Event):
    engine: str
    tier: str
    active: int
    cached: int
    free: int
    reserved: int
    fill: float | None = None


class CacheBytesChanged(Event):
    """A cache that has no blocks and no limit."""

    engine: str
    device: int
    host: int | None


class HoldingsChanged(Event):
    engine: str
    blocks: Mapping[str, Sequence[int]]  # request -> its device, shared and host blocks now


class BlocksMoved(Event):
    """Totals since the engine started."""

    engine: str
    to_host: int
    to_device: int
