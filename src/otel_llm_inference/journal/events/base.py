"""What all facts have in common."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

AttributeValue = str | bool | int | float | Sequence[str] | Sequence[int] | Sequence[float]
Attributes = Mapping[str, AttributeValue]


class Event(Struct, array_like=True, tag=True, gc=False):
    """A struct, because one is built and encoded without running any Python."""


class LastingEvent(Event):
    """Kept outside the ring, because everything after it depends on it."""
