"""When a server hands each request's outputs on. A batch is one record, and no Python runs for a token."""

import time
from collections import Counter
from collections.abc import Iterable
from itertools import compress, repeat

from otel_llm_inference import launch
from otel_llm_inference.journal.events import OutputsHandedOn, RequestAnswered

_NO_OUTPUT_YET, _PAUSED = -1, 0


class Streams:
    """The extension has a twin of `take_up` and `done`, which works on these slots."""

    __slots__ = ("began", "engine", "last", "worked")

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.last: dict[str, int] = {}  # when each open request last had an output
        self.began = self.worked = 0  # of the last batch

    def open(self, request: str) -> None:
        self.last[request] = _NO_OUTPUT_YET

    def pause(self, request: str) -> None:
        """It waits for more input, and that is no gap between tokens."""
        if request in self.last:
            self.last[request] = _PAUSED

    def close(self, request: str) -> None:
        self.last.pop(request, None)

    def answer(
        self, request: str, reason: str, tokens: int | None, error_type: str | None, is_refusal: bool = False
    ) -> None:
        self.close(request)
        launch.record(RequestAnswered(self.engine, request, reason, tokens, error_type, is_refusal=is_refusal))

    def take_up(self, requests: Iterable[str]) -> None:
        """Recorded first, since the work on the batch records the ends of its requests.

        A request is named once for each of its outputs, and those after the first come with no wait.
        """
        last, now = self.last, time.monotonic_ns()
        outputs = [*filter(last.__contains__, requests)]
        live = [*dict.fromkeys(outputs)]
        earlier = [*map(last.__getitem__, live)]
        last.update(zip(live, repeat(now)))
        counts = Counter(earlier)
        firsts = [*compress(live, map(_NO_OUTPUT_YET.__eq__, earlier))] if _NO_OUTPUT_YET in counts else []
        gaps = [(now - then, count) for then, count in counts.items() if then > _PAUSED]
        if repeats := len(outputs) - len(live):
            gaps.append((0, repeats))
        launch.record(OutputsHandedOn(self.engine, self.worked, live[0] if live else None, firsts, gaps))
        self.began, self.worked = now, 0

    def done(self) -> None:
        self.worked = time.monotonic_ns() - self.began
