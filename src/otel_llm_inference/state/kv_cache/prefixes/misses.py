"""The causes of misses, and how a prompt's tokens are divided among them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from otel_llm_inference.state.kv_cache.prefixes.repeats import Prompt, Repeats
from otel_llm_inference.state.requests.earlier import Divergence

# Every engine has a series for each of these. The others get one when they first happen.
USUAL_CAUSES = NEW, EVICTED, PARTIAL_BLOCK, IN_FLIGHT, RESET, OTHER = (
    "new",
    "evicted",
    "partial_block",
    "in_flight",
    "reset",
    "other",
)
DIVERGED, OTHER_ENGINE, LARGE_BLOCK = "diverged", "other_engine", "large_block"
NOT_KEPT = {"state": "state_not_kept", "window": "window_not_kept"}  # by the kind of checkpoint

LARGE_BLOCK_TOKENS = 128  # what a smaller block loses is too little for samples to measure, or to matter

# A cause, and the block or token up to which it holds. It begins where those before it in a list have ended.
Stretch = tuple[int, str]


class Splitter:
    """It divides the missed tokens of an engine's prompts among causes, and remembers the prompts for later ones."""

    def __init__(self, block_tokens: int, page_tokens: int) -> None:
        self._size, self._page = block_tokens, page_tokens
        self._repeats = Repeats(block_tokens)

    def split(
        self, prompt: Prompt, seen_here: Sequence[Stretch], elsewhere: int, cached: int, limit: int
    ) -> tuple[Counter[str], Divergence | None]:
        """`seen_here` and `elsewhere` are in blocks. It has hit `cached` tokens, and was allowed to hit `limit`."""
        size, page, tokens = self._size, self._page, prompt.tokens
        most, hittable = (tokens - 1) // size, (tokens - 1) // page * page  # the last token is always computed
        stretches = [*_with_other_engine(seen_here, elsewhere)]
        seen = max(end for end, _ in stretches)
        ends = [(min(end * size, hittable), cause) for end, cause in stretches]
        if divergence := self._repeats.divergence(prompt, max(seen * size, cached)):
            ends.append((min(divergence.hits // page * page, hittable), DIVERGED))
            if cached < divergence.at + size and page < size:  # the engine's own match is exact
                divergence = divergence._replace(at=max(divergence.at, cached))
        if page >= LARGE_BLOCK_TOKENS:
            ends.append((min(self._repeats.shared_tokens(prompt, seen), tokens - 1), LARGE_BLOCK))
        self._repeats.remember(prompt)
        if page > 1:
            ends += [(tokens // page * page * (seen <= most), NEW), (tokens, PARTIAL_BLOCK)]
        is_all_seen = seen > most or (page < size and cached == hittable)
        ends.append((tokens, PARTIAL_BLOCK if is_all_seen else NEW))
        if limit < tokens - 1:
            ends = [*((min(end, limit // page * page), cause) for end, cause in ends), (tokens, OTHER)]
        misses = _count(ends, cached)
        return misses, divergence if misses[DIVERGED] else None


def _with_other_engine(stretches: Iterable[Stretch], elsewhere: int) -> Iterator[Stretch]:
    """What this engine has lost or never had, and another has cached, was missed because of the request's route."""
    for end, cause in stretches:
        if cause in (EVICTED, RESET):
            yield min(end, elsewhere), OTHER_ENGINE
        yield end, cause
    yield elsewhere, OTHER_ENGINE


def _count(stretches: Iterable[Stretch], start: int) -> Counter[str]:
    misses = Counter[str]()
    for end, cause in stretches:
        if end > start:
            misses[cause], start = misses[cause] + end - start, end
    return misses
