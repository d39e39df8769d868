"""What earlier requests had of a request's prompt, and why it was computed again."""

from typing import NamedTuple

from otel_llm_inference.report.model.telemetry import Attributes
from otel_llm_inference.schema import attr

_UNAVOIDABLE = "new", "partial_block"
_CAUSE_OF = {key: cause for cause, key in attr.MISSED_TOKENS.items() if cause not in _UNAVOIDABLE}


class Turn(NamedTuple):
    """The request before another in its session."""

    id: str
    input_tokens: int
    seconds: float  # by which it came earlier
    is_on_other_engine: bool
    differs_at: int | None  # about where the later prompt leaves this one's, if it does not go on from it


class Reuse(NamedTuple):
    """One request's misses that a cache could have spared it, and the earlier requests that they concern."""

    misses: dict[str, int]  # tokens, by cause
    diverged_at: int | None = None
    diverged_from: str | None = None
    previous_turn: Turn | None = None


NOTHING = Reuse({})


def of(known: Attributes) -> Reuse:
    misses = {_CAUSE_OF[key]: known[key] for key in filter(_CAUSE_OF.__contains__, known) if known[key] > 0}
    turn = None
    if previous := known.text(attr.PREVIOUS_ID):
        tokens, seconds = known.integer(attr.PREVIOUS_TOKENS) or 0, known.number(attr.PREVIOUS_SECONDS) or 0
        is_elsewhere = known.get(attr.PREVIOUS_ELSEWHERE) is True
        turn = Turn(previous, tokens, seconds, is_elsewhere, known.integer(attr.PREVIOUS_DIFFERS_AT))
    if not misses and turn is None:
        return NOTHING
    return Reuse(misses, known.integer(attr.DIVERGED_AT), known.text(attr.DIVERGED_FROM), turn)
