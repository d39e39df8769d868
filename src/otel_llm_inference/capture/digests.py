"""Short digests of blocks. An engine's own hashes would confirm a guessed prompt, so these have a secret key."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Sequence

from otel_llm_inference.journal.events import DIGEST_BITS

KEY = os.urandom(16)  # it never leaves this process's memory
MASK = (1 << DIGEST_BITS) - 1


def of_hashes(hashes: Iterable[bytes]) -> list[int]:
    """Python hashes bytes with SipHash, whose own key PYTHONHASHSEED can fix. The extension has a twin of this."""
    return [*map(MASK.__and__, map(hash, map(KEY.__add__, hashes)))]


def of_tokens(tokens: Sequence[int], block_tokens: int, first: int = 0, salt: str = "") -> list[int]:
    """For an engine that keeps no hashes with a request. Only whole blocks have one."""
    data, step = memoryview(array("q", tokens)).cast("B"), 8 * block_tokens
    running = hashlib.blake2b(salt.encode("utf-8", "replace") + b"\0", digest_size=DIGEST_BITS // 8, key=KEY)
    running.update(data[: first * step])
    digests = []
    for start in range(first * step, len(data) - step + 1, step):
        running.update(data[start : start + step])
        digests.append(int.from_bytes(running.digest()))
    return digests
