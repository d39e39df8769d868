"""Short pauses that keep coming between ordinary steps, as under a CPU quota. No median of steps shows them."""

FORGOTTEN_NS = 30_000_000_000


class Stutter:
    """One that has lasted, and is now expected."""

    def __init__(self, excess: int = 0, time: int = 0) -> None:
        self._excess, self._last = excess, time

    def explains(self, excess: int, time: int) -> bool:
        if time - self._last > FORGOTTEN_NS or not self._excess / 2 <= excess <= self._excess * 1.5:
            return False
        self._last = time
        return True
