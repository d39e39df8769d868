"""Answers "why do I see nothing?" without importing an engine or touching a device."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    """The outcome of one check."""

    state: Literal["ok", "note", "problem", "detail"]  # a detail belongs to the check before it
    text: str
    fix: str | None = None
