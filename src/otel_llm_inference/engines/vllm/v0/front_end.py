"""Who sent each V0 request: to the engine itself, to its asynchronous wrapper, or to a server's client of it."""

import sys
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.capture.front_end import caller_context, since_wall_time, tenant_of
from otel_llm_inference.capture.server import http
from otel_llm_inference.engines.vllm.serving import blocking, responses
from otel_llm_inference.engines.vllm.v0 import scheduler
from otel_llm_inference.journal.events import RequestAnswered, RequestReceived
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.redaction import redacted_name

# A caller that gives up before the engine has seen its request leaves its entry behind.
MAX_CALLERS = 10_000


class _Caller(NamedTuple):
    """The trace and the HTTP request from which a request came."""

    trace_context: dict[str, str] | None
    exchange: http.Exchange | None


@dataclass
class _Engine:
    """What we keep for one V0 engine's front end."""

    key: str
    has_remote_client: bool = False
    is_adding: bool = False
    # The asynchronous engine adds requests in a task of its own, whose context is that of its first caller.
    callers: dict[str, _Caller] = field(default_factory=dict)


_engines: WeakKeyDictionary[Any, _Engine] = WeakKeyDictionary()
_clients: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
# The server discards a request's trace headers unless vLLM's own tracing is on.
_http_headers: ContextVar[Mapping[str, str] | None] = ContextVar("vllm.v0.headers", default=None)


def adopt(engine: Any, key: str) -> None:
    _engines[engine] = _Engine(key)
    patcher.apply_to_class_of(engine, ENGINE_HOOKS)


def _key_of(engine: Any) -> str | None:
    return known.key if (known := _engines.get(engine)) else None


def adopt_client(client: Any, key: str) -> None:
    _clients[client] = key


def _engine_ids(request: str, params: Any) -> list[str]:
    """From 0.6.4, each of several samples is a request of its own."""
    samples = getattr(params, "n", 1)
    if samples > 1 and hasattr(sys.modules["vllm.sequence"], "ParallelSampleSequenceGroup"):
        return [f"{request}_parallel_sample_{index}" for index in range(samples)]
    return [request]


def _caller(call: Call) -> _Caller:
    if (exchange := http.exchange.get()) is not None and exchange.first_request is None:
        exchange.first_request = call["request_id"]
        exchange.leave_http_layer()
    return _Caller(caller_context(call.get("trace_headers") or _http_headers.get()), exchange)


def _report_received(key: str, call: Call, arrival: int, caller: _Caller) -> None:
    response = responses.claim(call["request_id"])
    ids, adapter = _engine_ids(call["request_id"], call["params"]), call.get("lora_request")
    group, lora = call["request_id"] if len(ids) > 1 else None, adapter and redacted_name(str(adapter.lora_name))
    context, exchange = caller
    sender = tenant_of(exchange, lora, None if exchange else call.get("trace_headers") or _http_headers.get())
    # Each step of a beam search is a request of its own, and only the first begins at the receipt.
    is_later_beam = exchange and "beam_search" in call["request_id"] and call["request_id"] != exchange.first_request
    for id in ids:
        event = RequestReceived(key, id, response.id, arrival, context, response.operation, group, lora, tenant=sender)
        if exchange is not None and not is_later_beam:
            event.arrival, event.preparation = exchange.receipt, exchange.preparation
        launch.record(event)


def _report_refused(key: str, call: Call) -> None:
    if call.error is not None:
        for id in _engine_ids(call["request_id"], call["params"]):
            launch.record(RequestAnswered(key, id, "error", None, type(call.error).__name__, is_refusal=True))


def _received(call: Call) -> Around:
    known = _engines.get(call.instance)
    if known is None or known.has_remote_client or known.is_adding:  # it calls itself for each sample
        return
    caller = known.callers.pop(call["request_id"], None) or _caller(call)
    _report_received(known.key, call, time.monotonic_ns() - since_wall_time(call["arrival_time"]), caller)
    known.is_adding = True
    yield
    known.is_adding = False
    _report_refused(known.key, call)


def _added_for_client(call: Call) -> Around:
    if (known := _engines.get(call.instance)) and known.has_remote_client:
        yield
        _report_refused(known.key, call)


def _step(call: Call) -> Around:
    yield
    # After an InputProcessingError the engine aborts the one request, and goes on.
    if isinstance(call.error, Exception) and type(call.error).__name__ != "InputProcessingError":
        scheduler.fail_requests(call.instance, call.error)


def _wrap_asynchronously(call: Call) -> Around:
    yield
    if getattr(call.instance, "engine", call.instance) in _engines:
        patcher.apply_to_class_of(call.instance, ASYNC_ENGINE_HOOKS)


def _remember_caller(call: Call) -> None:
    if known := _engines.get(call.instance.engine):
        known.callers.setdefault(call["request_id"], _caller(call))
        if len(known.callers) > MAX_CALLERS:
            del known.callers[next(iter(known.callers))]


def _loop_died(call: Call) -> None:
    scheduler.fail_requests(call.instance.engine, call.first)


def _serve_remote_client(call: Call) -> Around:
    yield
    if call.error is None and (known := _engines.get(call.instance.engine)):
        known.has_remote_client = True


def _sent_by_client(call: Call) -> None:
    if key := _clients.get(call.instance):
        _report_received(key, call, time.monotonic_ns(), _caller(call))


def _serve(call: Call) -> None:
    client = getattr(call.first.state, "engine_client", call.first)
    known = _engines.get(getattr(client, "engine", client))
    if key := known.key if known else _clients.get(client):
        http.adopt(call.first, lambda application: key)


def _keep_headers(call: Call) -> None:
    _http_headers.set(call.first)


_REQUEST = ("request_id", "params")
ENGINE_HOOKS = [
    Hook("vllm.v0.request.received", "_add_processed_request", _received, (*_REQUEST, "arrival_time")),
    Hook("vllm.v0.request.refused", "add_request", _added_for_client, _REQUEST),
    Hook("vllm.v0.request.failed", "step", _step),
]
ASYNC_ENGINE_HOOKS = [
    Hook("vllm.v0.async_engine.generate", "generate", _remember_caller, ("request_id",)),
    Hook("vllm.v0.async_engine.encode", "encode", _remember_caller, ("request_id",)),
    Hook("vllm.v0.async_engine.add", "add_request", _remember_caller, ("request_id",)),
    Hook("vllm.v0.async_engine.failed", "set_errored", _loop_died),
]
HOOKS = [
    *responses.V0_HOOKS,
    blocking.hook("vllm.v0.blocking_call", _key_of),
    Hook("vllm.v0.async_engine", "vllm.engine.async_llm_engine:AsyncLLMEngine.__init__", _wrap_asynchronously),
    Hook("vllm.v0.served_engine", "vllm.engine.multiprocessing.engine:MQLLMEngine.__init__", _serve_remote_client),
    Hook(
        "vllm.v0.client.request",
        "vllm.engine.multiprocessing.client:MQLLMEngineClient._process_request",
        _sent_by_client,
        _REQUEST,
    ),
    Hook("vllm.v0.server", "vllm.entrypoints.launcher:serve_http", _serve, optional=True),
    Hook(
        "vllm.v0.request.headers",
        "vllm.entrypoints.openai.serving_engine:OpenAIServing._get_trace_headers",
        _keep_headers,
        optional=True,
    ),
]
