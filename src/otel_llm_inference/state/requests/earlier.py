"""How a request's prompt stands to earlier ones."""

from typing import NamedTuple


class Divergence(NamedTuple):
    """A prompt differs from an earlier one, and then repeats it."""

    request: str  # the earlier one
    at: int  # they differ here, or a little later
    hits: int  # the tokens that it would have had cached, had what differs come after what is repeated


class PreviousTurn(NamedTuple):
    """The request before this one in its session."""

    request: str
    prompt_tokens: int
    nanoseconds: int  # from its admission to this one's
    is_on_same_engine: bool
    differs_at: int | None  # about where this prompt leaves that one, if it is known not to go on from its end
