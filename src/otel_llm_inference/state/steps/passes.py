"""The forward passes of data-parallel ranks that step together, put together from what each rank records."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import Workload

MAX_DECODE_GROWTH = 16  # in tokens from one pass to the next, beyond which a rank is taken to prefill
MAX_PADDING = 1.34  # how much larger a CUDA graph can be than the batch that it is chosen for


class Share(Struct, gc=False):
    """One rank's part in a pass."""

    rank: int | None  # none if the ranks said only what all were padded to
    workload: Workload
    prefills: Mapping[str, tuple[Request, int]] = {}  # each request in prefill, with its tokens
    is_estimated: bool = False  # only its tokens are known, since it runs on another host


class Pass:
    """One forward pass of all ranks. Every device finishes it when the slowest does."""

    __slots__ = ("_decode_tokens", "_is_padded", "end", "entered", "shares", "synced", "tokens")

    def __init__(self, event: events.RanksSynced, decode_tokens: Sequence[int], time: int) -> None:
        self.tokens, self._decode_tokens, self._is_padded = event.tokens, decode_tokens, event.is_padded
        self.synced = time  # when the ranks had agreed on it
        self.end = 0  # when its result arrived, once a rank on this host has had one
        self.entered: dict[int, int] = {}  # when each rank on this host began to wait for the others
        self.shares: dict[int, Share | None] = {}  # of those ranks, with none for a dummy batch

    def beside(self, rank: int, own: Workload | None) -> list[Share]:
        """What the other ranks ran. `own` is this rank's work, unless it ran a dummy batch."""
        found = [share for other, share in self.shares.items() if share and other != rank]
        if len(self.shares) == len(self.tokens):
            return found
        unseen = [other for other in range(len(self.tokens)) if other not in self.shares]
        if not self._is_padded:
            return found + [self._estimate(other, other, own) for other in unseen]
        seen = [each.workload.prefill_tokens + each.workload.decode_tokens for each in self.shares.values() if each]
        if unseen and self.tokens[0] > max(seen, default=1) * MAX_PADDING:
            found.append(self._estimate(unseen[0], unseen[0] if len(unseen) == 1 else None, own))
        return found

    def latest_rank(self, rank: int, left: int) -> int | None:
        """Whom this rank waited for, if all but one are known to have come in the first half of its wait."""
        halfway = (self.entered[rank] + left) // 2
        late = [other for other in range(len(self.tokens)) if self.entered.get(other, left) > halfway]
        return late[0] if len(late) == 1 else None

    def _estimate(self, at: int, rank: int | None, own: Workload | None) -> Share:
        """Its decoding requests are taken to be like this rank's, and any other tokens to be a prompt's first."""
        decode = self._decode_tokens[at]
        prefill, rows, context = self.tokens[at] - decode, decode, 0
        if own and own.decode_tokens:
            rows = round(decode * (own.rows - own.prefill_rows) / own.decode_tokens)
            context = decode * (own.context - own.prefill_context) // own.decode_tokens
        work = Workload(prefill, decode, context + prefill, prefill**2 // 2, rows + bool(prefill), int(bool(prefill)))
        work.prefill_context = prefill
        if own:  # all ranks run the same graph, or none
            work.graph, work.is_eager = own.graph, own.is_eager
            work.padding = max(0, own.padded_tokens - self.tokens[at]) if own.graph else 0
        return Share(rank, work, is_estimated=True)


class Passes:
    """Matches the records of an instance's ranks.

    No rank leaves a collective before all have recorded the one before it, so the records come pass by pass.
    """

    def __init__(self) -> None:
        self._last: Pass | None = None
        self._decode_tokens: Sequence[int] = ()

    def join(self, rank: int, event: events.RanksSynced, share: Share | None, time: int) -> Pass:
        last = self._last
        if last is None or rank in last.entered or last.tokens != event.tokens:
            self._decode_tokens = event.decode_tokens or self._guess_decode_tokens(event.tokens)
            last = self._last = Pass(event, self._decode_tokens, time)
        last.entered[rank] = event.entered
        if share is not None or not event.number:  # a step that was lost in a gap is estimated like a remote one
            last.shares[rank] = share
        return last

    def _guess_decode_tokens(self, tokens: Sequence[int]) -> list[int]:
        """A decode batch changes little from pass to pass, and a prefill's chunks repeat only when they are full."""
        if self._last is None or len(self._last.tokens) != len(tokens):
            return [each if each <= MAX_DECODE_GROWTH else 0 for each in tokens]
        return [
            now if now <= decoding + MAX_DECODE_GROWTH or (now == before and now % 64) else decoding
            for now, before, decoding in zip(tokens, self._last.tokens, self._decode_tokens, strict=True)
        ]


def share_of(rank: int, step: Step, requests: Mapping[str, Request]) -> Share:
    prefills = step.scheduled.prefills.items()
    return Share(rank, step.workload, {id: (requests[id], tokens) for id, tokens in prefills if id in requests})
