"""A set of hashes in 8 bytes each. Python's own takes 100, which would be a sixth of a large recording's memory."""

from collections import defaultdict

_BUCKET_MASK = (1 << 14) - 1


class Identities:
    """The spans that have been seen, each by a hash of its ids."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, identity: int) -> bool:
        """Whether it is new."""
        bucket, packed = self._buckets[identity & _BUCKET_MASK], identity.to_bytes(8, signed=True)
        if bucket.find(packed) >= 0:
            return False
        bucket += packed
        return True

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values())) // 8
