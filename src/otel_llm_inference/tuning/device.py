"""The device in a replay: it runs steps one after another, each for the time that the cost model gives it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from math import ceil, inf, sqrt

from otel_llm_inference.state.cost.curve import Curve, terms_of
from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.tuning.pace import Pace


class Device:
    """Its clock and its totals, in seconds."""

    def __init__(
        self,
        cost: Curve,
        graphs: Sequence[int] = (),
        prefill_graphs: Sequence[int] | None = None,
        pace: Pace | None = None,
    ) -> None:
        self.pace = pace
        self.steps, self.busy, self.doubt = 0, 0.0, 0.0
        self.end = self.end_before = -inf  # of the last step that it was given, and of the one before that
        self.reach: defaultdict[int, float] = defaultdict(float)
        self._cost, self._graphs = cost, (graphs, graphs if prefill_graphs is None else prefill_graphs)
        self._size = cache(self._pad)
        self._context_price = cost.price({"context": 1}) / 1e9
        self._most = cost.tokens[-1], *[cost.most.get(name) or 1 for name in ("rows", "context", "pairs")]

    def run(self, now: float, work: Workload, most: int = 1, growth: float = 0, until: float = inf) -> int:
        """Run a step up to `most` times, with `growth` more context each time, and return how many times it ran.

        It stops with the first that ends at `until` or later.
        """
        tokens = work.prefill_tokens + work.decode_tokens
        work.padding, work.is_eager, fixed, doubt = self._size(tokens, work.prefill_tokens > 0)
        terms = terms_of(work)
        first = last = total = (fixed + self._cost.price(terms)) / 1e9
        start, factor = max(now, self.end), 1.0
        if pace := self.pace:
            pause, factor = pace.begin(start, now > self.end), pace.factor
            first = last = total = first * factor + pause
            most, change = pace.lasts(work, most) if most > 1 and not pause else (1, inf)
            until = min(until, change)
        count = most
        if most > 1:
            rise = growth * self._context_price * factor
            if start + (first + rise * most) * most > until:
                count = min(most, _steps_in(until - start, first, rise))
            last = first + rise * (count - 1)
            total = (first + last) / 2 * count
        self.end_before = start + total - last if count > 1 else self.end
        self.end, self.steps, self.busy = start + total, self.steps + count, self.busy + total
        if pace:
            pace.count(work, count)
        terms["context"] += growth * (count - 1) / 2  # of the mean step
        most_tokens, rows, context, pairs = self._most
        times = max(
            (tokens + work.padding) / most_tokens,
            work.rows / rows,
            terms["context"] / context,
            work.pairs / pairs,
        )
        if times > 1:
            self.doubt += (doubt + self._cost.doubt_of_terms(terms)) * count * factor / 1e9
        self.reach[1 if times <= 1 else 1 << (ceil(times) - 1).bit_length()] += total
        return count

    def _pad(self, tokens: int, has_prefill: bool) -> tuple[int, bool, float, float]:
        """The step's padding, whether it runs eagerly, and the time of its tokens with the doubt about that."""
        graphs = self._graphs[has_prefill]
        padded = graphs[at] if (at := bisect_left(graphs, tokens)) < len(graphs) else tokens
        is_eager = at == len(graphs) and any(self._graphs)
        return padded - tokens, is_eager, self._cost.time_of_tokens(padded), self._cost.doubt_of_tokens(padded)


def _steps_in(seconds: float, first: float, rise: float) -> int:
    """The fewest steps that last so long, if each takes `rise` longer than the one before."""
    if seconds <= first or first <= 0:
        return 1
    linear = first - rise / 2
    return ceil(2 * seconds / (linear + sqrt(linear * linear + 2 * rise * seconds)))
