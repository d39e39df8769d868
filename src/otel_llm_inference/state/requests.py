"""The open requests of one front end and its engines. One closes when both sides have recorded its end."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from otel_llm_inference.journal import events
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.request import Request

if TYPE_CHECKING:
    from otel_llm_inference.state.engine import Engine

# How long a request that has ended on one side waits for the other. The wait begins again for as long as the
# scheduler is held up, until the limit.
GRACE_NS = 3_000_000_000
LONGEST_WAIT_NS = 300_000_000_000
MOST_REQUESTS = 250_000
MOST_UNQUEUED = 10_000


class OpenRequests:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.by_id: OrderedDict[str, Request] = OrderedDict()
        self._ending: OrderedDict[str, Request] = OrderedDict()
        # Closed before any scheduler here had them. One may yet get them, and that is no new request.
        self._unqueued: OrderedDict[str, Request] = OrderedDict()
        self._last_held_up = 0

    def received(self, engine: Engine, event: events.RequestReceived, time: int) -> None:
        if event.request in self.by_id:  # the id is being used again
            self._close(self.by_id[event.request], time)
        request = self._add(Request.arriving(event.request, engine, min(event.arrival, time)), time)
        request.client_id, request.operation = event.client_id, event.operation
        request.trace_headers = event.trace_headers
        self._unqueued.pop(event.request, None)

    def queued(self, engine: Engine, event: events.RequestQueued, time: int) -> Request:
        request = self.by_id.get(event.request)
        if request is not None and request.queued is not None:
            self._close(request, time)
            request = None
        if late := self._unqueued.pop(event.request, None):
            request = self._add(late, time)
        request = request or self._add(Request.arriving(event.request, engine, time), time)
        request.engine, request.queued, request.prompt_tokens = engine, event, event.prompt_tokens
        request.operation = request.operation or event.operation
        return request

    def answered(self, event: events.RequestAnswered, time: int) -> None:
        request = self.by_id.get(event.request)
        if request is not None and request.answered is None:
            request.answered = event
            self.end(request, time, is_whole=request.finished is not None or request.was_refused)

    def end(self, request: Request, time: int, is_whole: bool) -> None:
        if self.by_id.get(request.id) is not request:
            return
        request.end = request.end or time
        if is_whole:
            self._close(request, time)
        else:
            self._ending.setdefault(request.id, request)

    def tick(self, time: int, is_held_up: bool) -> None:
        if is_held_up:
            self._last_held_up = time
        while self._ending:
            oldest = next(iter(self._ending.values()))
            end = oldest.end or 0
            if time - max(end, self._last_held_up) < GRACE_NS and time - end < LONGEST_WAIT_NS:
                return
            self._close(oldest, time)

    def close_all(self, time: int) -> None:
        for request in list(self.by_id.values()):
            self._close(request, time)

    def _add(self, request: Request, time: int) -> Request:
        if len(self.by_id) >= MOST_REQUESTS:
            oldest = next(iter(self.by_id.values()))
            oldest.incomplete = True
            oldest.engine.requests.pop(oldest.id, None)
            self._close(oldest, time)
        self.by_id[request.id] = request
        return request

    def _close(self, request: Request, time: int) -> None:
        del self.by_id[request.id]
        self._ending.pop(request.id, None)
        if request.incomplete and request.reason is None:
            self._observer.request_lost()
            return
        if request.is_session and request.first_step is not None and request.input_tokens is not None:
            request.engine.totals.tokens["input"] += request.input_tokens - (request.prompt_tokens or 0)
        self._observer.request_closed(request, request.end or time)
        request.is_closed = True
        if request.queued is None and request.answered is not None and not request.was_refused:
            self._unqueued[request.id] = request
            if len(self._unqueued) > MOST_UNQUEUED:
                self._unqueued.popitem(last=False)
