"""Our own spans and metric points, as the report holds them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from otel_llm_inference.schema import attr


class Attributes(dict[str, Any]):
    """The attributes of a span or a point. A value of the wrong type reads as absent."""

    __slots__ = ()

    def text(self, key: str) -> str | None:
        value = self.get(key)
        return value if type(value) is str else None

    def integer(self, key: str) -> int | None:
        value = self.get(key)
        return value if type(value) is int else None

    def number(self, key: str) -> float | None:
        value = self.get(key)
        return value if type(value) in (int, float) else None

    def texts(self, key: str) -> tuple[str, ...]:
        return self._all(key, {str})

    def integers(self, key: str) -> tuple[int, ...]:
        return self._all(key, {int})

    def numbers(self, key: str) -> tuple[float, ...]:
        return self._all(key, {int, float})

    def _all(self, key: str, types: set[type]) -> tuple[Any, ...]:
        values = self.get(key)
        return values if type(values) is tuple and types.issuperset(map(type, values)) else ()


class EngineKey(NamedTuple):
    """The identity of an engine within a recording."""

    launch: int  # stands for the resource
    number: int | None


# Every request and step has a key, and they share a few.
_engine_key = lru_cache(1024)(EngineKey)


class Span(Struct, gc=False):
    """One of our spans. Its times are in nanoseconds since the epoch."""

    name: str
    launch: int
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    attributes: Attributes
    message: str = ""
    is_cut: bool = False

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9

    @property
    def requests_named(self) -> int:
        """Counting those whose ids did not fit."""
        return len(self.attributes.texts(attr.REQUEST_IDS)) + (self.attributes.integer(attr.REQUEST_IDS_OMITTED) or 0)

    @property
    def engine(self) -> EngineKey:
        return _engine_key(self.launch, self.attributes.integer(attr.ENGINE_INDEX))


@dataclass(frozen=True, slots=True)
class Point:
    """One data point of one of our metrics."""

    metric: str
    launch: int
    attributes: Attributes
    start: int
    time: int
    is_delta: bool
    value: float  # a histogram's sum
    count: int  # a histogram's samples
    highest: float  # of those. Where a point does not say, this and the lowest are what its buckets allow
    lowest: float
    bounds: tuple[float, ...]
    counts: tuple[int, ...]

    @property
    def engine(self) -> EngineKey:
        return _engine_key(self.launch, self.attributes.integer(attr.ENGINE_INDEX))


class Step(Struct, frozen=True, gc=False):
    """One traced step of an engine."""

    start: int
    seconds: float
    number: int | None
    batch_size: int | None
    kind: str  # compile, prefill or decode
    tokens: int
    is_typical: bool  # it was not traced for standing out
    engine: EngineKey


class OpenRequests(NamedTuple):
    """The requests of one launch that had not ended when a window did."""

    running: int
    waiting: int
    waiting_at_start: int
    fewest_lately: int = 0  # that were waiting in the window's last seconds
    lately_since: int = 0
    lately_seconds: float = 0

    def __str__(self) -> str:
        growth = f", up from {self.waiting_at_start:,} at its start" if self.waiting > self.waiting_at_start else ""
        return f"{self.running:,} running, {self.waiting:,} waiting{growth}"
