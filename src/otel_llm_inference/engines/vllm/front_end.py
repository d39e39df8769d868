"""Requests as the client sees them: their ids, trace context and true finish reasons."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.facts import RequestAnswered, RequestReceived
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.probes.front_end import caller_context, since_wall_time

_engines: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
# vLLM discards a request's trace headers unless its own tracing is on.
_headers: ContextVar[tuple[str, Mapping[str, str] | None]] = ContextVar("vllm.headers", default=("", None))


def adopt(output_processor: Any, engine: str) -> None:
    _engines[output_processor] = engine


def _keep_headers(call: Call) -> None:
    _headers.set((call["request_id"], call.get("trace_headers")))


def _received(call: Call) -> None:
    engine, request = _engines.get(call.instance), call["request"]
    if engine is None or request.request_id in call.instance.request_states:  # more input for a live request
        return
    client_id = getattr(request, "external_req_id", None) or request.request_id
    kept_for, kept = _headers.get()
    headers = getattr(request, "trace_headers", None) or (kept if kept_for == client_id else None)
    client_id = identity.response_id(client_id)
    arrival = time.monotonic_ns() - since_wall_time(request.arrival_time)
    launch.emit(RequestReceived(engine, request.request_id, client_id, arrival, caller_context(headers)))


def _answered(call: Call) -> None:
    if engine := _engines.get(call.instance):
        state = call["req_state"]
        count_tokens = getattr(state.detokenizer, "num_output_tokens", None)
        tokens = count_tokens() if count_tokens else None
        launch.emit(RequestAnswered(engine, state.request_id, str(call["finish_reason"]), tokens))


def _aborted(call: Call) -> Around:
    yield
    if engine := _engines.get(call.instance):
        for request in call.result or ():
            launch.emit(RequestAnswered(engine, request, "abort", None))


def _engine_died(call: Call) -> None:
    if engine := _engines.get(call.instance):
        for request in list(call.instance.request_states):
            launch.emit(RequestAnswered(engine, request, "error", None, type(call.first).__name__))


_OUTPUTS = "vllm.v1.engine.output_processor:OutputProcessor"
HOOKS = [
    Hook(
        "vllm.request.headers",
        "vllm.v1.engine.async_llm:AsyncLLM.add_request",
        _keep_headers,
        ("request_id", "trace_headers"),
    ),
    Hook("vllm.request.received", f"{_OUTPUTS}.add_request", _received, ("request",)),
    Hook("vllm.request.answered", f"{_OUTPUTS}._update_stats_from_finished", _answered, ("req_state", "finish_reason")),
    Hook("vllm.request.aborted", f"{_OUTPUTS}.abort_requests", _aborted),
    Hook("vllm.request.failed", f"{_OUTPUTS}.propagate_error", _engine_died),
]
