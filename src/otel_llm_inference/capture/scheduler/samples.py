"""Keyed digests of short windows of a prompt, by which a repeat is recognised wherever in a later prompt it stands.

A block's digest covers all tokens before it, so one changed token changes all later digests. A sample covers only its
own window. The tokens choose where windows begin, so an insertion moves later samples and does not change them.
"""

import hashlib
import sys
from array import array
from collections.abc import Sequence
from operator import eq

from otel_llm_inference.capture.scheduler import digests
from otel_llm_inference.journal.events import SAMPLE_BITS, SAMPLE_STEP, SAMPLE_TOKENS
from otel_llm_inference.native import choose

# native/digests.c has the same numbers.
DENSE_TOKENS, LONGEST_HOP = 4096, 48
SHORTEST_SPARSE_HOP = 64  # after the dense beginning, where there is one sample in about 320 tokens
MAX_COUNTING = 3  # of a window's tokens, those whose id is one more than the id before
TABLES = hashlib.shake_128(digests.KEY).digest(3 * 256)  # secret, so that the places of samples say nothing either
_NEXT_BYTE = bytes([*range(1, 256), 0])


def _scores(low_bytes: bytes, tables: bytes) -> bytes:
    """For each position, a byte that depends on the three tokens from there."""
    mixed = 0
    for at in range(3):
        mixed ^= int.from_bytes(low_bytes[at:].translate(tables[256 * at : 256 * (at + 1)]), "little")
    return mixed.to_bytes(len(low_bytes), "little")


def sample_windows(tokens: "array[int]", first: int, key: bytes, tables: bytes) -> list[int]:
    """A window begins at the lowest score within a hop of the last, and in a long prompt only at a score of zero."""
    data, width, found = tokens.tobytes(), tokens.itemsize, []
    low_bytes = data[0 if sys.byteorder == "little" else width - 1 :: width]
    scores, successors = _scores(low_bytes, tables), low_bytes.translate(_NEXT_BYTE)
    start, end = first, len(tokens) - SAMPLE_TOKENS + 1
    while start + LONGEST_HOP <= end:
        if start < DENSE_TOKENS:
            at = scores.rfind(min(scores[start : start + LONGEST_HOP]), start, start + LONGEST_HOP)
        elif (at := scores.find(0, start + SHORTEST_SPARSE_HOP, end)) < 0:
            break
        start, stop = at + 1, at + SAMPLE_TOKENS
        # The "random" prompts of the engines' benchmarks count up through the vocabulary, and so overlap by chance.
        if sum(map(eq, successors[at:stop], low_bytes[start:stop])) <= MAX_COUNTING:
            digest = digests.siphash(key + data[at * width : stop * width])[: SAMPLE_BITS // 8]
            found.append(at // SAMPLE_STEP << SAMPLE_BITS | int.from_bytes(digest, "little"))
    return found


_sample_windows = choose(sample_windows)


def of_prompt(tokens: Sequence[int], salt: str = "", first: int = 0) -> list[int]:
    """Tokens before `first` are left out."""
    whole = tokens if isinstance(tokens, array) and tokens.itemsize in (4, 8) else array("q", tokens)
    return _sample_windows(whole, first, digests.salted_key(salt), TABLES)
