"""When a server hands each request's outputs on. A batch costs a few calls, and no Python runs for a token."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import repeat

from otel_llm_inference.journal.events import OutputsHandedOn


class Batch:
    __slots__ = ("began", "earlier", "example", "firsts", "time")

    def __init__(self) -> None:
        self.began = self.time = time.monotonic_ns()
        self.earlier: Counter[Batch | None] = Counter()
        self.firsts: list[str] = []
        self.example: str | None = None

    def handed_on(self, engine: str) -> OutputsHandedOn:
        self.time, earlier, self.earlier = time.monotonic_ns(), self.earlier, Counter()  # or batches would chain up
        gaps = [(batch.time, count) for batch, count in earlier.items() if batch is not None]
        return OutputsHandedOn(engine, self.began, self.example, self.firsts, gaps, self.time)


class Streams:
    def __init__(self) -> None:
        self._last: dict[str, Batch | None] = {}  # every open request
        self._without_output: set[str] = set()

    def open(self, request: str) -> None:
        self._last[request] = None
        self._without_output.add(request)

    def pause(self, request: str) -> None:
        """It waits for more input, and that is no gap between tokens."""
        if request in self._last:
            self._last[request] = None

    def close(self, request: str) -> None:
        self._last.pop(request, None)
        self._without_output.discard(request)

    def take_up(self, requests: Sequence[str]) -> Batch:
        batch, last = Batch(), self._last
        live = [*filter(last.__contains__, requests)]
        batch.earlier.update(map(last.get, live))
        last.update(zip(live, repeat(batch)))
        if None in batch.earlier:
            batch.firsts = [*self._without_output.intersection(live)]
            self._without_output.difference_update(batch.firsts)
        batch.example = live[0] if live else None
        return batch
