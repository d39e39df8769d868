"""What all events have in common."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

AttributeValue = str | bool | int | float | Sequence[str] | Sequence[int] | Sequence[float]
if TYPE_CHECKING:
    Attributes = Mapping[str, AttributeValue]
else:  # a decoder cannot tell the kinds of sequence apart
    Attributes = Mapping[str, Any]


class Event(Struct, array_like=True, gc=False):
    """A struct, because one is built, encoded and decoded without running any Python."""


class LastingEvent(Event):
    """Kept outside the ring, because everything after it depends on it."""
