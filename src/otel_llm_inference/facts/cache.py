"""The KV cache."""

from collections.abc import Mapping, Sequence

from otel_llm_inference.facts.base import Fact, LastingFact


class BlockSized(LastingFact):
    engine: str
    bytes: int  # of one block, summed over the engine's ranks


class PoolChanged(Fact):
    engine: str
    tier: str
    active: int
    cached: int
    free: int
    reserved: int
    fill: float | None = None


class CacheBytesChanged(Fact):
    """A cache that has no blocks and no limit."""

    engine: str
    device: int
    host: int | None


class HoldingsChanged(Fact):
    engine: str
    blocks: Mapping[str, Sequence[int]]  # request -> its device, shared and host blocks now


class BlocksMoved(Fact):
    """Totals since the engine started."""

    engine: str
    to_host: int
    to_device: int
