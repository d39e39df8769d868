"""`transformers serve` hands each batch of tokens on in a closure, which no hook can reach.

Its thread queues that on the event loop between two reads of the results, so we queue a callback on each side.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from otel_llm_inference.capture.server.hand_on import Streams
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call, Hook

_NAME = "transformers.serve.deliver"


class Results:
    """The server's queue of results, and the streams that it feeds."""

    def __init__(self, queue: Any) -> None:
        self.streams = Streams("")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_queued = False
        patcher.apply_to_object(queue, [Hook(_NAME, "get", self._read)])

    def follow(self, engine: str, request: str) -> None:
        self.streams.engine, self._loop = engine, asyncio.get_running_loop()
        self.streams.open(request)

    def _read(self, call: Call) -> Around:
        if self._has_queued:
            self._has_queued = False
            self._soon(self.streams.done)
        yield
        if call.error is None and call.result[0]:
            self._has_queued = True
            self._soon(partial(self.streams.take_up, map(str, call.result[0])))

    def _soon(self, work: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # it is closed
                self._loop.call_soon_threadsafe(lambda: guard(_NAME).run(work))
