"""A made-up GPU whose step time has a real one's shape: a roofline, whole tiles, padded graphs and quadratic attention.

It imports nothing, so that the rig's worker can use it too.
"""

from dataclasses import dataclass

LARGEST_GRAPH = 512


def padded(tokens):
    """The size of the CUDA graph that runs so many tokens."""
    if tokens <= 2 or tokens > LARGEST_GRAPH:
        return tokens
    return tokens + -tokens % (4 if tokens <= 4 else 8 if tokens <= 256 else 16)


@dataclass(frozen=True)
class Curve:
    """Costs in milliseconds."""

    weights: float  # to read them once
    token: float
    context: float  # to read one cached token
    pair: float  # of a prompt's token and one that it attends to

    def seconds(self, rows):
        """Each row is a request's tokens in this step, and those that it had computed before."""
        tokens = padded(sum(now for now, _ in rows))
        tiled = tokens + -tokens % 128
        dense = (self.weights**4 + (self.token * tiled) ** 4) ** 0.25 + self.token * tokens / 12
        pairs = sum(now * (before + now / 2) for now, before in rows if now > 8)
        # The kernel for mixed batches reads the cache less well than the one for decoding.
        read = sum(before for _, before in rows) * self.context * (1.4 if pairs else 1)
        return (dense + read + pairs * self.pair + self.weights * len(rows) / 4000) / 1000


CURVES = {
    "8b": Curve(11, 0.036, 9e-5, 2e-6),
    "1b": Curve(1.4, 0.004, 1.5e-5, 2e-7),
    "moe": Curve(22, 0.045, 2.5e-5, 2e-6),
}
