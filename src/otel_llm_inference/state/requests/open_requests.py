"""The open requests of one front end and its engines. One closes when both sides have recorded its end."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from otel_llm_inference.journal import events
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.requests.request import Request

if TYPE_CHECKING:
    from otel_llm_inference.state.engine import Engine

# How long a request that has ended on one side waits for the other. The wait begins again for as long as the
# scheduler is held up, until the limit.
GRACE_NS = 3_000_000_000
LONGEST_WAIT_NS = 300_000_000_000
MAX_REQUESTS = 250_000
MAX_UNQUEUED = 10_000


class OpenRequests:
    def __init__(self, observer: Observer, freezes: Freezes) -> None:
        self._observer = observer
        self._freezes = freezes
        self.by_id: OrderedDict[str, Request] = OrderedDict()
        self._ending: OrderedDict[str, Request] = OrderedDict()
        self._with_server: OrderedDict[str, Request] = OrderedDict()  # the engine has done with these
        # Closed before any scheduler here had them. One may yet get them, and that is no new request.
        self._unqueued: OrderedDict[str, Request] = OrderedDict()
        self._last_held_up = 0

    def received(self, engine: Engine, event: events.RequestReceived, time: int, pid: int) -> None:
        if event.request in self.by_id:  # the id is being used again
            self._close(self.by_id[event.request], time)
        request = self._add(Request.arriving(event.request, engine, min(event.arrival, time)), time)
        request.client_id, request.operation = event.client_id, event.operation
        request.trace_headers, request.received, request.sent = event.trace_headers, event, time
        if event.is_served:  # until now it was the server's work, and no wait in a queue
            request.server_pid, request.is_streamed, request.phase.start = pid, event.is_streamed, time
        engine.accounts.open(request, time)
        self._unqueued.pop(event.request, None)

    def queued(self, engine: Engine, event: events.RequestQueued, time: int) -> Request:
        request = self.by_id.get(event.request)
        if request is not None and request.queued is not None:
            self._close(request, time)
            request = None
        if late := self._unqueued.pop(event.request, None):
            request = self._add(late, time)
        request = request or self._add(Request.arriving(event.request, engine, time), time)
        if request.account is None or request.engine is not engine:  # a front end cannot tell which rank will get it
            engine.accounts.open(request, time)
        request.engine, request.queued, request.prompt_tokens = engine, event, event.prompt_tokens
        request.operation, request.queued_at = request.operation or event.operation, time
        return request

    def answered(self, event: events.RequestAnswered, time: int, pid: int) -> None:
        request = self.by_id.get(event.request)
        if request is not None and request.answered is None:
            request.answered = event
            if pid == request.server_pid:
                request.handed_on = request.end = time
            self.end(request, time)

    def handed_on(self, id: str, time: int) -> None:
        if (request := self.by_id.get(id)) is not None and request.awaits_server:
            request.handed_on = request.end = time
            self.end(request, time)

    def replied(self, event: events.ServerReplied, time: int) -> None:
        for request in filter(None, map(self.by_id.get, event.requests)):
            request.reply = event
            if request.is_whole:
                self._close(request, time)

    def end(self, request: Request, time: int) -> None:
        """One side has done with it."""
        if self.by_id.get(request.id) is not request:
            return
        request.end = request.end or time
        if request.is_whole:
            self._close(request, time)
        else:
            (self._with_server if request.awaits_server else self._ending).setdefault(request.id, request)

    def are_awaiting(self, server_pid: int) -> bool:
        return any(each.server_pid == server_pid and each.awaits_server for each in self.by_id.values())

    def stop_awaiting(self, server_pid: int, time: int, has_ended: bool) -> None:
        """The server has ended, or has a gap in its journal."""
        for request in [each for each in self.by_id.values() if each.server_pid == server_pid]:
            request.is_undelivered, request.server_pid = has_ended and request.awaits_server, None
            if self._with_server.pop(request.id, None):
                self.end(request, time)

    def tick(self, time: int, is_held_up: bool) -> None:
        elapsed = self._freezes.elapsed
        while self._with_server:
            first = next(iter(self._with_server.values()))
            if elapsed(first.end or 0, time) <= LONGEST_WAIT_NS:
                break
            self._close(first, time)
        if is_held_up:
            self._last_held_up = time
        while self._ending:
            oldest = next(iter(self._ending.values()))
            end = oldest.end or 0
            if elapsed(max(end, self._last_held_up), time) < GRACE_NS and elapsed(end, time) < LONGEST_WAIT_NS:
                return
            self._close(oldest, time)

    def close_all(self, time: int) -> None:
        for request in list(self.by_id.values()):
            self._close(request, time)

    def _add(self, request: Request, time: int) -> Request:
        if len(self.by_id) >= MAX_REQUESTS:
            oldest = next(iter(self.by_id.values()))
            oldest.incomplete = True
            oldest.engine.forget(oldest.id, 0, time)
            self._close(oldest, time)
        self.by_id[request.id] = request
        return request

    def _close(self, request: Request, time: int) -> None:
        del self.by_id[request.id]
        self._ending.pop(request.id, None)
        self._with_server.pop(request.id, None)
        request.engine.accounts.close(request, request.end or time)
        if request.incomplete and request.reason is None:
            self._observer.request_lost()
            return
        if request.is_session and request.first_step is not None and request.input_tokens is not None:
            later_chunks = request.input_tokens - (request.prompt_tokens or 0)
            request.engine.totals.tokens["input"] += later_chunks
            if request.engine.prefixes is not None:
                request.engine.totals.misses["other"] += later_chunks
        self._observer.request_closed(request, request.end or time)
        request.is_closed = True
        if request.queued is None and request.answered is not None and not request.was_refused:
            self._unqueued[request.id] = request
            if len(self._unqueued) > MAX_UNQUEUED:
                self._unqueued.popitem(last=False)
