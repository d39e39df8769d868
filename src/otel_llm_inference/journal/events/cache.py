"""The KV cache."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otel_llm_inference.journal.events.base import Event, LastingEvent

BlockTable = Sequence[Sequence[int]]  # a request's block ids, for each group of layers


class BlockSized(LastingEvent, tag=20):
    engine: str
    bytes: int  # of one block, summed over the engine's ranks


class BlockPool(NamedTuple):
    """A range of block ids."""

    tier: str = "device"
    weight: int = 1  # its blocks' size, in the blocks that are reported
    size: int | None = None  # given if the engine does not count the pool itself


class BlockTablesDescribed(LastingEvent, tag=21):
    engine: str
    pools: Sequence[BlockPool]
    groups: Sequence[int | None]  # the pool of each group in a table, or none for a group that is not counted
    null_block: int | None = None  # it fills slots that hold no block
    page_tokens: int = 0  # for an engine whose requests hold a number of tokens, in blocks that have no ids
    grows_by_one: bool = False  # each that decodes in a step then holds one more, unless the step's record says more


class BlocksChanged(Event, tag=22):
    """Applied in the order `freed`, `grown`, `tables`, `sizes`, `listed`."""

    engine: str
    grown: Mapping[str, BlockTable] = {}
    tables: Mapping[str, BlockTable] = {}  # all that a request holds now
    freed: Sequence[tuple[str, Sequence[int]]] = ()  # blocks of the first pool that slid out of a request's window
    on_host: Mapping[str, int] = {}  # where host blocks have no ids
    counts: Mapping[str, tuple[int, int, int]] = {}  # device, shared and host blocks, where none has an id
    tokens: Mapping[str, int] = {}  # that a request has room for on the device
    sizes: Mapping[str, Sequence[int]] = {}  # in place of a table that is too long: its blocks in each group
    listed: Mapping[str, BlockTable] = {}  # some ids of the blocks that a request is already known to hold


class PoolChanged(Event, tag=23):
    engine: str
    tier: str
    active: int
    cached: int
    free: int
    reserved: int


class EmptySlotsMeasured(Event, tag=24):
    engine: str
    blocks: float  # the unused room in the device blocks that requests hold


class PoolMiscounted(Event, tag=60):
    """The engine's own check has found that a pool's parts do not add up to its size."""

    engine: str
    pool: str
    size: int  # in the engine's own unit, such as tokens
    surplus: int  # negative if some are lost, positive if some are counted twice

    @property
    def in_words(self) -> str:
        how = "counted twice" if self.surplus > 0 else "neither free, cached nor held"
        return f"the {self.pool} pool is off by {self.surplus:+,} of {self.size:,} slots, which are {how}"


class CacheBytesChanged(Event, tag=25):
    """A cache that has no blocks and no limit."""

    engine: str
    device: int
    host: int | None


class BlocksMoved(Event, tag=26):
    """Totals since the engine started."""

    engine: str
    to_host: int
    to_device: int


class BlocksEvicted(Event, tag=61):
    """From an engine that evicts whole leaves, whose sizes the reporter's model only comes near."""

    engine: str
    blocks: int


DIGEST_BITS = 40
# A sample is the digest of a window of tokens. Above its bits is the window's position, in steps of several tokens.
SAMPLE_BITS, SAMPLE_TOKENS, SAMPLE_STEP = 32, 32, 16


class PrefixCacheDescribed(LastingEvent, tag=39):
    engine: str
    block_tokens: int  # that one digest covers
    # `lru`; `leaves`, a radix tree's least recently used, each whole; or `all` at once.
    # None if that is not known, as with several kinds of layer.
    eviction: str | None
    page_tokens: int = 0  # if hits and the pool come in smaller blocks than digests do
    checkpoint: str | None = None  # what some layers need where a hit ends: a Mamba `state`, or a sliding `window`
    checkpoint_tokens: int = 0  # one is kept every so many tokens, as well as where prompts end or fork
    has_full_attention: bool = True


class BlocksHashed(Event, tag=38):
    """Before a request's admission or end. No reporter has the digests' key, and a black box leaves them out."""

    engine: str
    request: str
    first: int  # of its blocks
    digests: Sequence[int]
    hit_limit: int | None = None  # the most tokens that it may take from the cache, as when it asks for their logprobs
    # How far its layers of full attention found the prompt cached. It may be 0 if that is no further than the hit.
    matched_tokens: int | None = None
    samples: Sequence[int] = ()  # of its prompt


class PrefixCacheReset(Event, tag=55):
    engine: str
