"""What each sequence of a `generate()` call came to. That is in tensors, which no hook may wait for."""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_llm_inference.patching.guard import guard

_guard = guard("transformers.generate.sequences")


class Ending(NamedTuple):
    """How many tokens a sequence got, and why it ended."""

    tokens: int
    reason: str


def when_on_host(tensors: list[Any], then: Callable[[list[Any] | None], None]) -> None:
    """Call `then` with the tensors as lists, or with none if they cannot be read, as after a device's failure."""
    started = _guard.run(_start_copies, tensors)
    if started is None:
        then(None)
    elif not started[1]:
        then(_guard.run(_read, *started))
    else:
        threading.Thread(target=lambda: _guard.run(then, _guard.run(_read, *started)), name="otel-tokens").start()


def _start_copies(tensors: list[Any]) -> tuple[list[Any], dict[Any, Any]]:
    devices = {each.device for each in tensors if each is not None and not each.is_cpu}
    copies = [None if each is None else each.to("cpu", non_blocking=True) for each in tensors]
    stream_of = sys.modules["torch"].accelerator.current_stream
    return copies, {device: stream_of(device).record_event() for device in devices}


def _read(copies: list[Any], events: dict[Any, Any]) -> list[Any]:
    for device, event in events.items():
        if device.type == "cuda":  # a new thread is on GPU 0, where freeing the event could open a context
            sys.modules["torch"].cuda.set_device(device)
        event.synchronize()
    return [None if each is None else each.tolist() for each in copies]


class Stops:
    """The rows that have stopped, read from each step's verdict once that has reached the host."""

    def __init__(self) -> None:
        self._rows: set[int] = set()
        self._unread: deque[tuple[list[Any], dict[Any, Any]]] = deque()

    def add(self, verdict: Any) -> None:
        self._unread.append(_start_copies([verdict]))

    def so_far(self) -> set[int]:
        """The loop has itself waited for the verdicts of earlier steps, so their copies are done."""
        while self._unread and all(event.query() for event in self._unread[0][1].values()):
            [verdict], _ = self._unread.popleft()
            self._rows.update(itertools.compress(itertools.count(), verdict.tolist()))
        return self._rows


def of_rows(tokens: list[list[int]], stops: list[list[bool]], end_ids: set[int], most: int | None) -> list[Ending]:
    """`stops` has each row's verdict in each step. A row that has stopped goes on being computed, as padding."""
    endings = []
    for row, verdicts in zip(tokens, stops, strict=True):
        count = min(len(row), verdicts.index(True) + 1) if len(tokens) > 1 and True in verdicts else len(row)
        endings.append(_ending(row[:count], end_ids, most))
    return endings


def of_beams(tokens: list[list[int]], end_ids: set[int], padding: int | None, most: int | None) -> list[Ending]:
    """The verdicts were on candidates, so the chosen sequences are read up to their end token or their padding."""
    endings = []
    for row in tokens:
        count = min((row.index(end) + 1 for end in end_ids if end in row), default=None)
        if count is None:
            count = len(row)
            while len(tokens) > 1 and count and row[count - 1] == padding:
                count -= 1
        endings.append(_ending(row[:count], end_ids, most))
    return endings


def _ending(row: list[int], end_ids: set[int], most: int | None) -> Ending:
    ran_out = most is not None and len(row) >= most and not end_ids.intersection(row[-1:])
    return Ending(len(row), "length" if ran_out else "stop")
