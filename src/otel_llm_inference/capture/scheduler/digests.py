"""Short digests of blocks. An engine's own hashes would confirm a guessed prompt, so these have a secret key."""

import os
import sys
from array import array
from collections.abc import Iterable, Sequence

from otel_llm_inference.journal.events import DIGEST_BITS
from otel_llm_inference.native import choose

KEY = os.urandom(16)  # it never leaves this process's memory
MASK = (1 << DIGEST_BITS) - 1


def of_hashes(hashes: Iterable[bytes]) -> list[int]:
    """Python hashes bytes with SipHash, whose own key PYTHONHASHSEED can fix. The extension has a twin of this."""
    return [*map(MASK.__and__, map(hash, map(KEY.__add__, hashes)))]


def chained(data: "array[int]", step: int, first: int, key: bytes, mask: int) -> list[int]:
    """Each block of `step` bytes is hashed with the hash of the one before."""
    whole, link, digests = data.tobytes(), 0, []
    for start in range(0, len(whole) - step + 1, step):
        link = hash(key + link.to_bytes(8, sys.byteorder, signed=True) + whole[start : start + step])
        digests.append(link & mask)
    return digests[first:]


_chained = choose(chained)


def of_tokens(tokens: Sequence[int], block_tokens: int, first: int = 0, salt: str = "") -> list[int]:
    """For an engine that keeps no hashes with a request. Only whole blocks have one."""
    return _chained(array("q", tokens), 8 * block_tokens, first, KEY + salt.encode("utf-8", "replace"), MASK)
