"""An attribute of someone else's module, class or object, while something of ours is in it."""

from collections.abc import Callable
from typing import Any


class Slot:
    def __init__(self, holder: Any, name: str, ours: Any, stop_reading: Callable[[], None]) -> None:
        self._holder, self._name, self._ours, self._stop_reading = holder, name, ours, stop_reading
        self._replaced = getattr(holder, "__dict__", {}).get(name)
        setattr(holder, name, ours)

    def restore(self) -> None:
        self._stop_reading()
        if vars(self._holder).get(self._name) is not self._ours:
            return  # someone has wrapped it since, and ours stays as a pass-through
        if self._replaced is None:
            delattr(self._holder, self._name)
        else:
            setattr(self._holder, self._name, self._replaced)
