"""A step's time as a function of its work: a curve over its tokens, and a price for each other kind of work."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from math import ceil, sqrt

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


def most_growth(fewer: float, more: float) -> float:
    """Twice the tokens, or twice the tiles, take at most twice as long."""
    return max(more / fewer, ceil(more / TILE) / ceil(fewer / TILE))


class Curve(Struct, frozen=True):
    """A fitted step time, in nanoseconds. No more work ever takes less time."""

    tokens: Sequence[float]  # rising, and with their padding. Between them the curve is straight, but for jumps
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
            # A device goes from reading weights to computing, so its curve bends upwards until it is in proportion to
            # the tokens. A hyperbola does that, and the upper half of the range shows how far the bend has gone.
            computing = min(1, (1 - self._halved() ** 2) * 4 / 3)
            return times[-1] * sqrt(1 + computing * ((tokens / knots[-1]) ** 2 - 1))
        if not at:
            return times[0]
        fewer, more, shorter, longer = knots[at - 1], knots[at], times[at - 1], times[at]
        straight = shorter + (longer - shorter) * (tokens - fewer) / (more - fewer)
        if longer * fewer <= shorter * more:
            return straight
        # A rise that is steeper than the tokens' is a jump to another tile, so a step has all of it or none.
        return max(min(straight, shorter * most_growth(fewer, tokens)), longer / most_growth(tokens, more))

    def doubt_of_tokens(self, tokens: float) -> float:
        """Past its last knot the curve may go on straight or rise in proportion. This is half of that range."""
        return self.times[-1] * max(0, self._halved() - 1 / 2) * max(0, tokens / self.tokens[-1] - 1)

    def doubt_of_terms(self, terms: Terms) -> float:
        """A price changes as its kernel fills the device, so work beyond any seen may cost nothing, or double."""
        return self.price({name: max(0, amount - self.most.get(name, 0)) for name, amount in terms.items()})

    def _halved(self) -> float:
        """The share of the last knot's time that half its tokens take."""
        return self.time_of_tokens(self.tokens[-1] / 2) / (self.times[-1] or 1)

    def most_time_of_tokens(self, tokens: float) -> float:
        """Fewer tokens take no longer, and more grow by no more than `most_growth`."""
        knots, times = self.tokens, self.times
        if not (at := bisect_left(knots, tokens)):
            return times[0]
        scaled = times[at - 1] * most_growth(knots[at - 1], tokens)
        return max(self.time_of_tokens(tokens), min(scaled, times[at]) if at < len(knots) else scaled)
