"""A server's Starlette application, seen from outside all of its middleware. Nothing here runs for a streamed chunk."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.front_end import caller_context, tenant_of, tenant_of_rejected
from otel_llm_inference.capture.server import event_loop, thread_pools
from otel_llm_inference.capture.server.hand_on import Streams
from otel_llm_inference.journal.events import ReplyBegan, RequestReceived, RequestRejected, ServerReplied, ServerWorked
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import ById

# By the end of the path. Others, such as /tokenize and /health, ask for no inference.
_OPERATIONS = {
    "chat": ("/chat/completions", "/chat/completions/batch", "/responses", "/messages"),
    "text_completion": ("/completions", "/generate", "/invocations", "/transcriptions", "/translations"),
    "embeddings": ("/embeddings", "/embed", "/pooling", "/classify", "/score", "/rerank"),
}
_USE_TOKENIZER = "/tokenize", "/detokenize", "/render"
_HANG_UP = re.compile("Client ?[Dd]isconnect|disconnected from the client")  # servers raise an error for one
FindEngine = Callable[[Any], str | None]  # given the application
_sent_guard = guard("server.sent")


class UvicornListener:
    """A listener on uvicorn's logs, which say once what it really sent, whatever middleware made of a reply.

    Each callback runs in its request's task. A client that has gone gets no status.
    """

    def __init__(self, on_status: Callable[[int], None], on_error: Callable[[object], None]) -> None:
        self._on_status, self._on_error = on_status, on_error

    def follow(self, send: object) -> Any:
        """Returns uvicorn's record of the request, or None behind another server."""
        cycle: Any = getattr(send, "__self__", None)
        if _sent_guard.stopped or not hasattr(cycle, "access_logger"):
            return None
        for logger in cycle.logger, cycle.access_logger:
            if self not in logger.filters:
                logger.filters.insert(0, self)  # another filter may drop the record
        if not (cycle.access_log and cycle.access_logger.isEnabledFor(logging.INFO)):
            cycle.access_logger, cycle.access_log = self, True
        return cycle

    def info(self, *line: Any, **_: object) -> None:
        """In place of an access log that is off."""
        _sent_guard.run(self._on_status, line[-1])

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:  # the application has raised, or left its reply unfinished
            _sent_guard.run(self._on_error, record.exc_info)
        elif record.name == "uvicorn.access" and isinstance(record.args, tuple) and record.args:
            self.info(*record.args)
        return True


class Exchange:
    """One HTTP request for inference."""

    def __init__(self, scope: Mapping[str, Any], operation: str, engine: str | None, send: object) -> None:
        self.receipt = time.monotonic_ns()
        self.scope, self.operation, self.engine = scope, operation, engine
        self.cycle = _uvicorn.follow(send)
        self.lag_before = event_loop.watch(engine, serves_http=True).pause_before(self.receipt, self.cycle)
        self.preparation: dict[str, int] = {}
        self.caller = thread_pools.Caller()
        self.user: object = None  # as its body gives it
        self.has_reached_handler = False  # which is behind any check of its credentials
        self.error_status: int | None = None
        self.first_request: str | None = None  # of those recorded for it
        self.first_asked = 0  # when the engine got that one
        self.is_queued = False  # for a thread that will record it, whether or not its client stays
        self._unreplied: list[RequestReceived] = []
        self._last_sent = 0  # when its status went, and then its last byte
        self._is_over = False
        if self.cycle is not None and hasattr(self.cycle, "on_response"):
            self.cycle.on_response = partial(self._complete, self.cycle.on_response)

    def _complete(self, on_response: Callable[[], None]) -> None:
        """uvicorn calls this once, after the last byte. The task may go on for long after that, in middleware."""
        self._last_sent = time.monotonic_ns()
        on_response()

    @property
    def _has_hung_up(self) -> bool:
        """Whether the client left before any status was sent."""
        return self.cycle is not None and self.cycle.disconnected and not self.cycle.response_started

    @property
    def _was_left_waiting(self) -> bool:
        """A handler sends a stream's status before it asks the engine. Middleware that sends one has an answer."""
        if self.cycle is None or self.is_queued:
            return False
        return self._has_hung_up or (self.has_reached_handler and self.cycle.disconnected)

    @property
    def is_sent(self) -> bool:
        return self.cycle is not None and bool(self.cycle.response_complete)

    def include(self, event: RequestReceived, is_unstreamed: bool) -> None:
        event.awaits_reply, event.is_unstreamed = True, is_unstreamed
        event.is_reply_timed = self.cycle is not None and not self._is_over
        event.awaits_status = event.is_reply_timed and not is_unstreamed and not self._last_sent
        self._unreplied.append(event)
        self.caller.holder.id = self.caller.holder.id or event.client_id or event.request

    def begin_reply(self) -> None:
        self._last_sent = time.monotonic_ns()
        if held := [each for each in self._unreplied if each.awaits_status]:
            launch.record(ReplyBegan(held[0].engine, [each.request for each in held]))

    def reply(self, status: int, has_failed: bool = False) -> None:
        if asked := self._unreplied:
            self._unreplied = []
            requests, has_hung_up = [each.request for each in asked], self._has_hung_up
            ended = time.monotonic_ns() if has_hung_up else self._last_sent
            waits = self.caller.waits()
            launch.record(ServerReplied(asked[0].engine, requests, status, has_failed, ended, has_hung_up, waits))

    def end(self) -> None:
        status, self._is_over = self.error_status, True
        # Servers other than uvicorn also send an error to a client that has hung up.
        self.reply(status or 200, has_failed=status is not None and self.cycle is not None)
        if self.first_request is None and (status is not None or self._was_left_waiting):
            self.first_request, headers = "", self.headers()
            id, context = headers.get("x-request-id") or self.caller.holder.id, caller_context(headers)
            event = RequestRejected(self.engine, id, self.receipt, context, self.operation, status)
            event.tenant, event.lag_before = tenant_of_rejected(self, status or 0), self.lag_before
            event.thread_waits = self.caller.waits()
            launch.record(event)

    def reach_handler(self, user: object) -> None:
        self.user, self.has_reached_handler = user, True
        self.caller.holder.tenant = tenant_of(self)

    def leave_http_layer(self) -> None:
        """For a server that does not stamp a request's arrival. The time until now went to middleware and parsing."""
        self.preparation["http"] = time.monotonic_ns() - self.receipt

    def worked(self, activity: str, began: int) -> None:
        """Waits for a thread, and other activities that lay within this one, are left out."""
        nanoseconds = self.caller.claim(began, time.monotonic_ns())
        self.preparation[activity] = self.preparation.get(activity, 0) + nanoseconds
        launch.record(ServerWorked(self.engine, activity, nanoseconds))

    def receive(self, event: RequestReceived, streams: Streams) -> None:
        """For a server that stamps a request's arrival, and then applies the template and tokenizes in one call."""
        if self.first_request is None:
            self.first_request = event.request
            self.worked("tokenize", max(event.arrival, _resumed))
        event.preparation = {**self.preparation, "http": max(0, event.arrival - self.receipt)}
        event.paused = max(0, _resumed - event.arrival)
        event.arrival, event.operation, event.lag_before = self.receipt, self.operation, self.lag_before
        event.is_served = True
        self.include(event, is_unstreamed=not event.is_streamed)
        if event.is_streamed:
            streams.open(event.request)

    def headers(self) -> dict[str, str]:
        """Of a header that is repeated, the first value counts, as it does in the server's check of a key."""
        return {name.decode("latin-1"): value.decode("latin-1") for name, value in list(self.scope["headers"])[::-1]}

    def header(self, name: bytes) -> str | None:
        """One of them, without the cost of decoding the others."""
        for each, value in self.scope["headers"]:
            if each == name:
                return str(value, "latin-1")
        return None


exchange: ContextVar[Exchange | None] = ContextVar("otel_llm_inference.exchange", default=None)
_applications: ById[FindEngine] = ById()
_resumed = 0
_end_guard = guard("server.end")


def resume(call: Call) -> None:
    """The server has held new requests back during a pause, and was not at work on them."""
    global _resumed
    _resumed = time.monotonic_ns()


def note_user(call: Call) -> None:
    """For a method that takes the parsed body first."""
    if (it := exchange.get()) is not None:
        it.reach_handler(getattr(call.first, "user", None))


def time_work(activity: str) -> Around:
    """The reader for a call that is all one activity of the server."""
    if (it := exchange.get()) is not None:
        began = time.monotonic_ns()
        yield
        it.worked(activity, began)


def adopt(application: Any, find_engine: FindEngine) -> None:
    _applications.attach(application, find_engine)
    patcher.apply_to_class_of(application, [RECEIPT])
    patcher.apply_on_import([RESPONSE, FAILURE])


@lru_cache(32)
def _operation_at(path: str) -> str | None:
    return next((name for name, ends in _OPERATIONS.items() if path.endswith(ends)), None)


def _receive(call: Call) -> None:
    """It runs in the request's task, whose context all that the request starts inherits."""
    find_engine, scope = _applications.get(id(call.instance)), call.get("scope")
    if find_engine is None or scope is None:  # uvicorn calls it with nothing, to see whether it is a factory
        return
    operation = _operation_at(scope["path"]) if scope.get("method") == "POST" else None
    exchange.set(it := Exchange(scope, operation, find_engine(call.instance), call.get("send")) if operation else None)
    path = next((each for each in _USE_TOKENIZER if scope.get("path", "").endswith(each)), None) if it is None else None
    thread_pools.caller.set(it.caller if it else thread_pools.Caller(path and f"POST {path}"))
    if not operation and scope.get("type") == "http":  # the lines that health checks log can fill a pipe too
        event_loop.watch(find_engine(call.instance), serves_http=True)
    if operation and (task := asyncio.current_task()):
        task.remove_done_callback(_end)  # an in-process client makes many requests in one task
        task.add_done_callback(_end)


def _end(task: object) -> None:
    """A reply can fail until its last chunk. A callback sees its end, and costs the chunks nothing."""
    if (it := exchange.get()) is not None:
        _end_guard.run(it.end)


def fail(error: object, status: int = 500) -> None:
    """If a stream has begun, no response will carry the status."""
    if (it := exchange.get()) is not None and not _HANG_UP.search(repr(error)):
        it.reply(status, has_failed=True)


def fail_unless_sent(error: object, status: int = 500) -> None:
    """For an exception handler. Middleware and background tasks can raise once the client has its whole reply."""
    if (it := exchange.get()) is not None and not it.is_sent:
        fail(error, status)


def fail_stream(call: Call) -> Around:
    """For a method that returns a stream's error chunk, as OpenAI's API has it."""
    yield
    if call.error is None:
        fail(error := json.loads(call.result)["error"], int(error["code"]))


def _respond(call: Call) -> None:
    """Behind another server than uvicorn. A streamed response has a method of its own, and no error status."""
    if (it := exchange.get()) is not None and it.cycle is None:
        _sent(int(call.instance.status_code))


def _sent(status: int) -> None:
    """A success can still break off. A stream asks its engine only after its status has gone."""
    if (it := exchange.get()) is None:
        return
    if it.cycle is not None:
        it.begin_reply()
    if status >= 400:
        it.error_status = status
        if it.cycle is None or it.first_request is not None:
            it.end()


_uvicorn = UvicornListener(_sent, fail_unless_sent)
RECEIPT = Hook("server.receipt", "__call__", _receive)
RESPONSE = Hook("server.response", "starlette.responses:Response.__call__", _respond)
_ERRORS = "starlette.middleware.errors:ServerErrorMiddleware"
FAILURE = Hook("server.failure", f"{_ERRORS}.error_response", lambda call: fail_unless_sent(call["exc"]), ("exc",))
