"""How full the blocks in use are. That moves with every token, so it is measured on a clock and not in every step."""

import time
from collections.abc import Callable

SECONDS = 1.0


class Fill:
    def __init__(self) -> None:
        self._value: float | None = None
        self._had_blocks = False
        self._due = 0.0

    def read(self, has_blocks: bool, measure: Callable[[], float | None]) -> float | None:
        if (now := time.monotonic()) >= self._due or has_blocks != self._had_blocks:
            self._value, self._had_blocks, self._due = measure() if has_blocks else None, has_blocks, now + SECONDS
        return self._value
