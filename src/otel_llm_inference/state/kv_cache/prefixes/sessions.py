"""The last turn of each session that a client has named, on whichever engine it ran."""

from array import array
from collections import OrderedDict
from typing import NamedTuple

from otel_llm_inference import text
from otel_llm_inference.state.requests.earlier import PreviousTurn
from otel_llm_inference.state.requests.request import Request

MAX_SESSIONS = 1 << 14


class _Turn(NamedTuple):
    """What is kept of a session's last request."""

    request: str
    response: int  # a hash of its response's id
    engine: str
    admitted_at: int
    prompt_tokens: int
    blocks: int
    last_digest: int | None  # of those blocks
    previous: PreviousTurn | None


class Sessions:
    """The sessions of a launch. Those that have been idle longest are forgotten."""

    def __init__(self) -> None:
        self._turns: OrderedDict[tuple[str | None, str], _Turn] = OrderedDict()  # by tenant and session

    def admitted(self, request: Request, session: str, digests: "array[int]", time: int) -> None:
        key, response = (request.tenant, session), hash(request.client_id or request.id)
        if (last := self._turns.pop(key, None)) is not None:
            # The samples and prompts of one call are one turn.
            request.previous_turn = (
                last.previous if last.response == response else _before(request, last, digests, time)
            )
        known = request.prompt_tokens or 0, len(digests), digests[-1] if digests else None, request.previous_turn
        self._turns[key] = _Turn(text.name(request.id), response, request.engine, time, *known)
        if len(self._turns) > MAX_SESSIONS:
            self._turns.popitem(last=False)


def _before(request: Request, last: _Turn, digests: "array[int]", time: int) -> PreviousTurn:
    is_same = last.engine == request.engine
    goes_on = not last.blocks or (last.blocks <= len(digests) and digests[last.blocks - 1] == last.last_digest)
    # Only the engine that had the previous prompt knows how much of it this one has.
    differs_at = request.prefix_tokens if is_same and not goes_on else None
    return PreviousTurn(last.request, last.prompt_tokens, time - last.admitted_at, is_same, differs_at)
