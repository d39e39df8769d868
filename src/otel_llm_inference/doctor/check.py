"""The outcome of one check."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    state: Literal["ok", "note", "problem", "detail"]  # a detail belongs to the check before it
    text: str
    fix: str | None = None
