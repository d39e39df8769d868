"""`transformers serve`: brings each request's id, arrival and trace from its HTTP handler to the engine.

Up to 5.24 the engine is a thread of the server. From 5.25 it is a child process that knows requests by
number, and the reporter joins the two sides: nothing is added to the messages between them.
"""

import os
import sys
import time
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.capture import front_end, startup
from otel_llm_inference.capture.server import http, thread_pools
from otel_llm_inference.engines.transformers import callers, generation, lanes
from otel_llm_inference.engines.transformers.callers import Caller
from otel_llm_inference.engines.transformers.results import Results
from otel_llm_inference.journal.events import EngineStopping, RequestAnswered, RequestHandedOn
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook

# For further API servers, which are started after their one model's process.
KEY_VARIABLE = "_OTEL_LLM_INFERENCE_SERVED_ENGINE"

_keys: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by the queue to the model's process
_results: WeakKeyDictionary[Any, Results] = WeakKeyDictionary()  # by the queue from it
_sending: ContextVar["_Sending | None"] = ContextVar("otel_llm_inference.transformers.sending", default=None)
_waiting: WeakKeyDictionary[Any, deque[Caller | None]] = WeakKeyDictionary()  # by inference thread


def _build_server(call: Call) -> Around:
    """The router is inside all middleware, so the request has its id and any server span is active."""
    yield
    if call.error is None:
        http.adopt(call.result, lambda _: os.environ.get(KEY_VARIABLE) if len(_keys) <= 1 else None)
        patcher.apply_to_object(call.result.router, [Hook("transformers.serve.request", "middleware_stack", _route)])


def _route(call: Call) -> None:
    scope = call.first
    if scope["type"] == "http":
        id = scope.get("state", {}).get("request_id")
        if id is not None and scope["path"].endswith("/responses"):
            id = f"resp_{id}"
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        operation = "chat" if scope["path"].endswith(("/chat/completions", "/responses")) else None
        exchange, context = http.exchange.get(), front_end.caller_context(headers)
        arrival = exchange.receipt if exchange else time.monotonic_ns()
        if exchange is not None:
            exchange.caller.holder.id = id
        callers.from_server.set(Caller(id, arrival, context, None, operation, exchange))


def _prepare(call: Call) -> Around:
    """One call applies a chat's template and tokenizes it."""
    thread_pools.watch(getattr(call.instance, "_tokenizer_thread", None), "tokenizer_wait")
    return http.time_work("tokenize")


def _validate(call: Call) -> None:
    if (exchange := http.exchange.get()) is not None and isinstance(call.first, dict):
        exchange.reach_handler(call.first.get("user"))
        exchange.leave_http_layer()
        if not (manager := call.instance.model_manager).force_model:
            exchange.engine = _engine_of(manager, call.first.get("model"))


def _engine_of(manager: Any, model: object) -> str | None:
    """The engine of the model that a request names, if that model has been started."""
    if not isinstance(model, str):
        return None
    if not hasattr(manager, "engines"):  # up to 5.24
        return lanes.key_of(model.partition("@")[0])
    client = manager.engines.get(sys.modules[_MODELS].canonical_model_id(model))
    return _keys.get(client.requests_queue) if client and client.requests_queue else None


def _submit(call: Call) -> None:
    _waiting.setdefault(call.instance, deque()).append(callers.from_server.get())
    if (exchange := http.exchange.get()) is not None:
        exchange.is_queued = True


def _run_thread(call: Call) -> None:
    waiting = _waiting.setdefault(call.instance, deque())
    patcher.apply_to_object(call.instance._queue, [Hook("transformers.serve.take", "get", partial(_take, waiting))])


def _take(waiting: deque[Caller | None], call: Call) -> Around:
    yield
    callers.from_server.set(waiting.popleft() if waiting else None)


def _key(trace_id: int, pid: int) -> str:
    """Both sides know the model's process, and the start-up trace that it inherits."""
    return f"{trace_id:032x}"[:12] + f"-{pid}"


def _start_process(call: Call) -> Around:
    startup.act_as("api_server")
    root = startup.begin()
    yield
    if call.error is None:
        startup.forget()  # the model's process says when it is ready
        process, requests, _ = call.result
        _keys[requests] = os.environ[KEY_VARIABLE] = _key(root.trace_id, process.pid)
    else:
        startup.end(None, call.error)


def _shut_down(call: Call) -> None:
    """The model's process is about to be terminated, which is no crash even if it has requests."""
    client = call.instance
    if client.managed_process is not None and not client.is_dead and (key := _keys.get(client.requests_queue)):
        launch.record(EngineStopping(key, None))


@dataclass
class _Sending:
    """A request that the server is handing to its engine."""

    client: Any
    is_streamed: bool
    announced: tuple[str, str] | None = None  # its engine and its id


def _read_results(call: Call) -> None:
    queue = call.instance.results_queue
    _results[queue] = Results(queue)


def _send(call: Call) -> Around:
    sending = _Sending(call.instance, call.get("streamer") is not None)
    _sending.set(sending if call["method"] == "generate" else None)
    yield
    if sending.announced is not None:
        launch.record(RequestHandedOn(*sending.announced))
        if results := _results.get(call.instance.results_queue):
            results.streams.close(sending.announced[1])


def _number(call: Call) -> Around:
    yield
    if (sending := _sending.get()) is not None and call.error is None:
        key, id = _keys.get(sending.client.requests_queue) or os.environ[KEY_VARIABLE], str(call.result)
        event, sending.announced = callers.current().asks_for(key, id), (key, id)
        event.is_served = True
        if (exchange := http.exchange.get()) is not None:
            exchange.include(event, is_unstreamed=not sending.is_streamed)
        if sending.is_streamed and (results := _results.get(sending.client.results_queue)):
            results.follow(key, id)
            event.is_streamed = True
        launch.record(event)


def _build_runner(call: Call) -> None:
    if (root := startup.inherited()) is None:  # no server started this process
        return
    startup.act_as("engine_core")
    lanes.serve_as(_key(root.trace_id, os.getpid()))
    if type(call.instance).__name__ == "GenerateRunner":  # with no manager, this is all of its start-up
        lane = generation.borrow_lane(call["model"])
        lane.hand_back()
        startup.begin(lane.key)
        startup.end(lane.key, None)


def _run_requests(call: Call) -> None:
    if lanes.served_key is not None:
        hook = Hook("transformers.serve.take", "get", partial(_take_numbered, call.instance))
        patcher.apply_to_object(call.instance.queue, [hook])


def _take_numbered(runner: Any, call: Call) -> Around:
    if (last := callers.from_server.get()) and last.announced_as is not None:  # it never came to a first step
        launch.record(RequestAnswered(lanes.served_key or "", last.announced_as, "error", 0))
    callers.from_server.set(None)
    yield
    if call.error is None and call.result[1].__name__ == "generate_tokens":
        number = call.result[0]
        if number in runner.cancelled_request_ids:
            launch.record(RequestAnswered(lanes.served_key or "", str(number), "abort", 0))
        else:
            callers.from_server.set(Caller(None, time.monotonic_ns(), None, str(number)))


def _refuse(call: Call) -> Around:
    yield
    if call.error is not None and lanes.served_key is not None:
        launch.record(RequestAnswered(lanes.served_key, str(call["request_id"]), "error", 0, type(call.error).__name__))


_UTILS = "transformers.cli.serving.utils"
_MODELS = "transformers.cli.serving.model_manager"
_CLIENT = f"{_MODELS}:EngineClient"
HOOKS = [
    Hook("transformers.serve", "transformers.cli.serving.server:build_server", _build_server),
    Hook("transformers.serve.submit", f"{_UTILS}:InferenceThread.submit", _submit, optional=True),
    Hook("transformers.serve.submit", f"{_UTILS}:InferenceThread.async_submit", _submit, optional=True),
    Hook("transformers.serve.thread", f"{_UTILS}:InferenceThread._run", _run_thread, optional=True),
    Hook("transformers.serve.start", f"{_CLIENT}.start_process", _start_process, optional=True),
    Hook("transformers.serve.stop", f"{_CLIENT}.shutdown", _shut_down, optional=True),
    Hook("transformers.serve.send", f"{_CLIENT}._send_request", _send, ("method",), optional=True, awaited=True),
    Hook("transformers.serve.results", f"{_CLIENT}._start_reading_results", _read_results, optional=True),
    Hook("transformers.serve.prepare", f"{_UTILS}:BaseHandler.run_in_thread", _prepare, optional=True, awaited=True),
    Hook("transformers.serve.body", f"{_UTILS}:BaseHandler._validate_request", _validate, optional=True),
    Hook("transformers.serve.number", f"{_MODELS}:make_request_id", _number, optional=True),
    Hook("transformers.serve.runner", f"{_UTILS}:GenerateRunner.__init__", _build_runner, ("model",), optional=True),
    Hook("transformers.serve.thread", f"{_UTILS}:GenerateRunner._process_requests", _run_requests, optional=True),
    Hook("transformers.serve.refuse", f"{_UTILS}:CBGenerateRunner.generate", _refuse, ("request_id",), optional=True),
]
