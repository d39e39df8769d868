"""Short digests of blocks. An engine's own hashes would confirm a guessed prompt, so these have a secret key."""

import hashlib
import sys
from _imp import source_hash
from array import array
from collections.abc import Iterable, Sequence
from functools import partial

from otel_llm_inference.journal.events import DIGEST_BITS
from otel_llm_inference.launch import digest_key
from otel_llm_inference.native import choose

KEY = digest_key.shared()
MASK = (1 << DIGEST_BITS) - 1
# SipHash-1-3, as eight little-endian bytes. Unlike `hash`, it gives the same result in every process.
siphash = partial(source_hash, 0)


def salted_key(salt: str) -> bytes:
    """Requests with different salts share nothing in an engine's cache, and so no digest."""
    return hashlib.blake2b(salt.encode("utf-8", "replace"), digest_size=len(KEY), key=KEY).digest() if salt else KEY


def of_hashes(hashes: Iterable[bytes]) -> list[int]:
    """For an engine that keeps its blocks' hashes with a request. The extension has a twin of this."""
    words = array("Q", b"".join(map(siphash, map(KEY.__add__, hashes))))
    if sys.byteorder == "big":
        words.byteswap()
    return [*map(MASK.__and__, words)]


def chained(data: "array[int]", step: int, first: int, key: bytes, mask: int) -> list[int]:
    """Each block of `step` bytes is hashed with the hash of the one before."""
    whole, link, digests = data.tobytes(), bytes(8), []
    for start in range(0, len(whole) - step + 1, step):
        link = siphash(key + link + whole[start : start + step])
        digests.append(int.from_bytes(link, "little") & mask)
    return digests[first:]


_chained = choose(chained)


def of_tokens(tokens: Sequence[int], block_tokens: int, first: int = 0, salt: str = "") -> list[int]:
    """For an engine that keeps no hashes with a request. Only whole blocks have one."""
    return _chained(array("q", tokens), 8 * block_tokens, first, salted_key(salt), MASK)
