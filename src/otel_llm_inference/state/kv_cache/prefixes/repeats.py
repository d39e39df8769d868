"""Finds the earlier prompt that a prompt repeats where no block can hit: after a difference, or inside a block."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence

from otel_llm_inference.journal.events import SAMPLE_BITS, SAMPLE_STEP, SAMPLE_TOKENS
from otel_llm_inference.state.kv_cache.prefixes.tree import shared_blocks
from otel_llm_inference.state.requests.earlier import Divergence

# Unrelated prompts share a chat template, and may quote one document. So a repeat counts only if it is this long,
MIN_REPEAT_TOKENS = 128
MIN_REPEAT_SAMPLES = 3
REPEAT_PER_DIFFERENCE = 4  # and so many times as long as all that differs before its end
GENERATION_BYTES = 8 << 20  # two generations of prompts are remembered
_ENTRY_BYTES, _PROMPT_BYTES = 80, 400
_DIGEST_MASK = (1 << SAMPLE_BITS) - 1


class Prompt:
    """The digests of a prompt's blocks, and its samples in the order of their positions."""

    __slots__ = ("digests", "id", "samples", "tokens")

    def __init__(self, id: str, tokens: int, digests: array[int], samples: Sequence[int]) -> None:
        self.id, self.tokens, self.digests, self.samples = id, tokens, digests, array("q", samples)

    def position(self, index: int) -> int:
        """Rounded down to a step."""
        return (self.samples[index] >> SAMPLE_BITS) * SAMPLE_STEP

    def first_from(self, token: int) -> int:
        """The index of the first sample that may begin at this token or later."""
        return bisect_left(self.samples, token // SAMPLE_STEP, key=lambda each: each >> SAMPLE_BITS)

    def room_after(self, index: int) -> int:
        """For how long a repeat is taken to go on after its last sample: to the end, or half way to the next sample."""
        end = self.position(index) + SAMPLE_TOKENS
        return self.tokens - end if index + 1 == len(self.samples) else max(0, self.position(index + 1) - end) // 2


class Repeats:
    """The recent prompts of one engine, by their samples."""

    def __init__(self, block_tokens: int) -> None:
        self._size = block_tokens
        self._recent: dict[int, Prompt] = {}  # the last prompt that had each sample
        self._older: dict[int, Prompt] = {}
        self._bytes = 0

    def remember(self, prompt: Prompt) -> None:
        if not prompt.samples:
            return
        if self._bytes + _ENTRY_BYTES * len(self._recent) > GENERATION_BYTES:
            self._older, self._recent, self._bytes = self._recent, {}, 0
        self._recent.update(dict.fromkeys(map(_DIGEST_MASK.__and__, prompt.samples), prompt))
        self._bytes += _PROMPT_BYTES + 8 * (len(prompt.samples) + len(prompt.digests))

    def divergence(self, prompt: Prompt, seen_tokens: int) -> Divergence | None:
        """The one that would win most. The first `seen_tokens` were in an earlier prompt as they are."""
        sources = self._sources(prompt, seen_tokens, prompt.tokens, MIN_REPEAT_SAMPLES)
        found = filter(None, (self._compare(prompt, each, seen_tokens) for each in sources))
        return max(found, key=lambda each: each.hits, default=None)

    def shared_tokens(self, prompt: Prompt, seen_blocks: int) -> int:
        """About how far it begins as an earlier prompt did, if that is into its first block that has not been seen."""
        start = seen_blocks * self._size
        sources = self._sources(prompt, start, start + self._size, 1)
        alike = (each for each in sources if shared_blocks(prompt.digests, each.digests) == seen_blocks)
        return max((self._alike_until(prompt, each, start) for each in alike), default=0)

    def _sources(self, prompt: Prompt, start: int, end: int, fewest: int) -> list[Prompt]:
        """The earlier prompts that had the first, the last and the most of its samples between those tokens."""
        digests = [*map(_DIGEST_MASK.__and__, prompt.samples[prompt.first_from(start) : prompt.first_from(end)])]
        owners = [*filter(None, map(self._recent.get, digests, map(self._older.get, digests)))]
        if len(owners) < fewest:
            return []
        return [*dict.fromkeys([owners[0], owners[-1], Counter(owners).most_common(1)[0][0]])]

    def _alike_until(self, prompt: Prompt, earlier: Prompt, start: int) -> int:
        """Both begin alike up to `start`, and differ or end in the block from there."""
        own, theirs, end = prompt.first_from(start), earlier.first_from(start), start
        for sample, other in zip(prompt.samples[own:], earlier.samples[theirs:], strict=False):
            if sample != other or prompt.position(own) + SAMPLE_TOKENS >= start + self._size:
                break
            end = prompt.position(own) + SAMPLE_TOKENS + min(prompt.room_after(own), earlier.room_after(theirs))
            own, theirs = own + 1, theirs + 1
        return min(end, start + self._size - 1)

    def _compare(self, prompt: Prompt, earlier: Prompt, seen_tokens: int) -> Divergence | None:
        common = shared_blocks(prompt.digests, earlier.digests) * self._size
        after = max(common + self._size, seen_tokens)  # only a repeat from here on has missed because of the difference
        differing = own_differing = repeated = samples = best = hits = 0
        own_end = their_end = common
        last: tuple[int, int] | None = None
        for own, theirs in _matches(prompt, earlier, common):
            start, their_start = prompt.position(own), earlier.position(theirs)
            own_gap, their_gap = start - own_end, their_start - their_end
            # A changed token spoils samples of both. If only one has samples between, it is sampled more densely.
            is_unbroken = last is not None and (own == last[0] + 1 or theirs == last[1] + 1)
            if not is_unbroken or abs(own_gap - their_gap) > SAMPLE_STEP:
                differing += max(0, own_gap, their_gap)
                own_differing += max(0, own_gap - SAMPLE_TOKENS)  # a gap is about a window longer than what differs
                own_end = max(own_end, start)
            repeated += max(0, start + SAMPLE_TOKENS - max(own_end, after))
            samples += start >= after
            own_end, their_end, last = start + SAMPLE_TOKENS, their_start + SAMPLE_TOKENS, (own, theirs)
            score = repeated - REPEAT_PER_DIFFERENCE * differing
            if score > best and repeated >= MIN_REPEAT_TOKENS and samples >= MIN_REPEAT_SAMPLES:
                best, hits = score, own_end + min(prompt.room_after(own), earlier.room_after(theirs)) - own_differing
        return Divergence(earlier.id, self._alike_until(prompt, earlier, common), hits) if hits else None


def _matches(prompt: Prompt, earlier: Prompt, start: int) -> Iterator[tuple[int, int]]:
    """The indexes of equal samples from that token on, in an order that both have. Text can repeat within a prompt."""
    places: dict[int, list[int]] = {}
    for index in range(earlier.first_from(start), len(earlier.samples)):
        places.setdefault(earlier.samples[index] & _DIGEST_MASK, []).append(index)
    last = -1
    for own in range(prompt.first_from(start), len(prompt.samples)):
        if (theirs := places.get(prompt.samples[own] & _DIGEST_MASK)) and theirs[-1] > last:
            yield own, (last := theirs[bisect_right(theirs, last)])
