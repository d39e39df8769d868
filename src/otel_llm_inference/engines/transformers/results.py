"""`transformers serve` hands each batch of tokens on in a closure, which no hook can reach.

Its thread queues that on the event loop between two reads of the results, so we queue a callback on each side.
"""

import asyncio
from contextlib import suppress
from typing import Any

from otel_llm_inference.capture import launch
from otel_llm_inference.capture.patching import patcher
from otel_llm_inference.capture.patching.guard import guard
from otel_llm_inference.capture.patching.hook import Around, Call, Hook
from otel_llm_inference.capture.server.hand_on import Batch, Streams

_NAME = "transformers.serve.deliver"


class Results:
    def __init__(self, queue: Any) -> None:
        self.streams = Streams()
        self._engine = ""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._batch: Batch | None = None
        self._has_queued = False
        patcher.apply_to_object(queue, [Hook(_NAME, "get", self._read)])

    def follow(self, engine: str, request: str) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self.streams.open(request)

    def _read(self, call: Call) -> Around:
        if self._has_queued:
            self._has_queued = False
            self._soon(self._handed_on)
        yield
        if call.error is None and call.result[0]:
            self._has_queued = True
            self._soon(self._take_up, [*map(str, call.result[0])])

    def _soon(self, *work: Any) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # it is closed
                self._loop.call_soon_threadsafe(guard(_NAME).run, *work)

    def _take_up(self, requests: list[str]) -> None:
        self._batch = self.streams.take_up(requests)

    def _handed_on(self) -> None:
        if self._batch is not None:
            launch.record(self._batch.handed_on(self._engine))
            self._batch = None
