"""A step's time as a function of its work: a curve over its tokens, and a price for each other kind of work."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from math import ceil

from msgspec import Struct

from otel_llm_inference.state.steps.workload import Workload

Terms = Mapping[str, float]
TILE = 128  # tokens. A matrix product costs as much for a part of a tile as for all of it
# So much of each kind of work is taken to cost less than a step, until steps show otherwise.
NEGLIGIBLE = {
    "rows": 1024,
    "context": 8192,
    "has_prefill": 2,
    "prefill_context": 8192,
    "context_beside_prefill": 65536,
    "pairs": 1 << 20,
    "is_eager": 1,
    "draft_tokens": 1024,
}
# Steps without these tell nothing of steps with them, as with any kind of work that is not listed above.
KINDS = "has_prefill", "is_eager"


def terms_of(work: Workload) -> dict[str, float]:
    """How much a step has of each kind of work but its tokens. A kind that it has none of may be left out."""
    context = work.context - work.prefill_context
    terms: dict[str, float] = {"rows": work.rows or work.decode_tokens, "context": context}
    if work.prefill_tokens:
        # A mixed batch takes another attention kernel, and often no graph.
        terms |= {"has_prefill": 1, "context_beside_prefill": context}
        terms |= {"pairs": work.pairs, "prefill_context": work.prefill_context}
    if work.is_eager:
        terms["is_eager"] = 1
    if work.extras:
        terms.update(work.extras)
    return terms


class Curve(Struct, frozen=True):
    """A fitted step time, in nanoseconds. No more work ever takes less time."""

    tokens: Sequence[float]  # rising, and with their padding. The curve is straight between them
    times: Sequence[float]  # of steps with so many tokens and no other work
    prices: Terms  # of one unit of each term
    most: Terms  # the most of each term that any step had
    error: float = 0  # the median share by which steps differ from it

    def time(self, tokens: float, terms: Terms) -> float:
        return self.time_of_tokens(tokens) + self.price(terms)

    def price(self, terms: Terms) -> float:
        find = self.prices.get
        return sum([amount * find(name, 0) for name, amount in terms.items()])

    def time_of_tokens(self, tokens: float) -> float:
        knots, times = self.tokens, self.times
        if (at := bisect_left(knots, tokens)) == len(knots):
            # The upper half of the range shows how far the device has gone from reading weights to computing.
            half = max(knots[0], knots[-1] / 2)
            slope = (times[-1] - self.time_of_tokens(half)) / (knots[-1] / 2)
            return times[-1] + min(slope, times[-1] / knots[-1]) * (tokens - knots[-1])
        if not at:
            return times[0]
        return times[at - 1] + (times[at] - times[at - 1]) * (tokens - knots[at - 1]) / (knots[at] - knots[at - 1])

    def most_time_of_tokens(self, tokens: float) -> float:
        """Fewer tokens take no longer, and twice the tokens, or twice the tiles, take at most twice as long."""
        knots, times = self.tokens, self.times
        if not (at := bisect_left(knots, tokens)):
            return times[0]
        scaled = times[at - 1] * max(tokens / knots[at - 1], ceil(tokens / TILE) / ceil(knots[at - 1] / TILE))
        return max(self.time_of_tokens(tokens), min(scaled, times[at]) if at < len(knots) else scaled)
