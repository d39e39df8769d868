"""Requests as the client sees them: their ids, trace context and true finish reasons."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from otel_llm_inference import launch
from otel_llm_inference.capture.front_end import caller_context, session_of, since_wall_time, tenant_of
from otel_llm_inference.capture.server import event_loop, http
from otel_llm_inference.capture.server.hand_on import Streams
from otel_llm_inference.engines.vllm.serving import per_batch, responses
from otel_llm_inference.journal.events import (
    EngineLost,
    EngineStopping,
    RequestAnswered,
    RequestHandedOn,
    RequestReceived,
)
from otel_llm_inference.native import choose
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import ById, Hot
from otel_llm_inference.redaction import redacted_name


class _Ask(Struct):
    """A call of an engine's `add_request`."""

    id: str
    response: responses.Response
    headers: Mapping[str, str] | None  # vLLM discards them unless its own tracing is on
    is_received: bool = False


class _Session:
    """A request whose input comes in chunks. vLLM keeps no finish reason for it."""

    def __init__(self, state: Any, streams: Streams | None) -> None:
        self.state, self._streams = state, streams
        self.last_reason: Any = None
        hook = Hook("vllm.request.chunk", "make_request_output", self._note_output, ("finish_reason",))
        patcher.apply_to_object(state, [hook])

    def _note_output(self, call: Call) -> None:
        self.last_reason = call["finish_reason"]
        if self.last_reason is not None and self._streams is not None:
            self._streams.pause(call.instance.request_id)


@dataclass(eq=False)
class _FrontEnd:
    """What we keep for one front end's output processor."""

    engine: str
    streams: Streams | None  # none for an offline engine, whose caller takes the outputs when it likes
    sessions: dict[str, _Session] = field(default_factory=dict)
    unanswered: set[str] = field(default_factory=set)  # forgotten by the front end. An answer usually follows at once

    def answer(self, request: str, reason: str, state: Any = None, error_type: str | None = None) -> None:
        input_tokens = None
        if session := self.sessions.pop(request, None):
            state, input_tokens = session.state, session.state.prompt_len
        count_tokens = state and getattr(state.detokenizer, "num_output_tokens", None)
        tokens = count_tokens() if count_tokens else None
        if self.streams is not None:
            self.streams.close(request)
        self.unanswered.discard(request)
        launch.record(RequestAnswered(self.engine, request, reason, tokens, error_type, input_tokens))

    def flush(self) -> None:
        """These got an error in place of an output."""
        for request in self.unanswered.copy():  # on another thread
            self.unanswered.discard(request)
            launch.record(RequestHandedOn(self.engine, request))


_front_ends: ById[_FrontEnd] = ById()  # by output processor
_ask: ContextVar[_Ask | None] = ContextVar("vllm.ask", default=None)


_OUTPUTS_GUARD, _ANSWERS_GUARD = guard("vllm.request.outputs"), guard("vllm.request.answered")


def adopt(output_processor: Any, engine: str, is_asynchronous: bool) -> None:
    streams = per_batch.streams.attach(output_processor, Streams(engine)) if is_asynchronous else None
    _front_ends.attach(output_processor, _FrontEnd(engine, streams))


def engine_of(client: Any) -> str | None:
    front_end = _front_ends.get(id(getattr(client, "output_processor", client)))
    return front_end.engine if front_end else None


def _asked(call: Call) -> Around:
    arrival, request_id = time.monotonic_ns(), str(call["request_id"])
    _ask.set(ask := _Ask(request_id, responses.claim(request_id), call.get("trace_headers")))
    yield
    _ask.set(None)
    outputs = call.instance.output_processor
    if call.error is None or ask.is_received or (front_end := _front_ends.get(id(outputs))) is None:
        return
    if request_id in outputs.request_states:  # it was refused for having the id of a live request
        request_id += "-refused"
    operation = "embeddings" if type(call["params"]).__name__ == "PoolingParams" else ask.response.operation
    context = caller_context(ask.headers)
    if (exchange := http.exchange.get()) is not None and exchange.first_request is None:
        arrival, exchange.first_request = exchange.receipt, request_id
    sender = tenant_of(exchange, None, ask.headers)
    event = RequestReceived(front_end.engine, request_id, ask.response.id, arrival, context, operation, tenant=sender)
    if exchange is not None:
        event.preparation = dict(exchange.preparation)
        exchange.include(event, is_unstreamed=True)
    launch.record(event)
    has_failed = isinstance(call.error, Exception)  # else its caller gave up
    reason, error_type = ("error", type(call.error).__name__) if has_failed else ("abort", None)
    launch.record(RequestAnswered(front_end.engine, request_id, reason, None, error_type, is_refusal=True))


def caller_of(request: Any) -> dict[str, str] | None:
    ask = _ask.get()
    return caller_context(getattr(request, "trace_headers", None) or (ask.headers if ask else None))


def _received(call: Call) -> Around | None:
    front_end, request = _front_ends.get(id(call.instance)), call["request"]
    request_id = request.request_id
    if front_end is None or request_id in call.instance.request_states:  # more input for a live request
        return None
    if (ask := _ask.get()) is not None:
        ask.is_received, response = True, ask.response
    else:
        response = responses.Response(getattr(request, "external_req_id", None) or request_id)
    exchange = http.exchange.get()
    arrival = time.monotonic_ns() - since_wall_time(request.arrival_time)
    event = RequestReceived(front_end.engine, request_id, response.id, arrival, caller_of(request), response.operation)
    event.group, event.lora = group_of(call), adapter_name(request.lora_request)
    event.tenant = tenant_of(exchange, event.lora, ask.headers if ask else None)
    event.session = session_of(exchange, getattr(request, "session_id", None))
    if front_end.streams is not None and _OUTPUTS_GUARD.state == _ANSWERS_GUARD.state == "active":
        front_end.streams.open(request_id)
        if exchange is None or exchange.engine != front_end.engine:  # else its receipt has done so
            event_loop.watch(front_end.engine)
        event.is_served = event.is_streamed = True
    if exchange is not None:
        exchange.first_request, params = exchange.first_request or request_id, request.sampling_params
        exchange.first_asked = exchange.first_asked or time.monotonic_ns()
        exchange.include(event, is_unstreamed=params is None or params.output_kind.name != "DELTA")
        # A later turn of one response does not begin at its receipt.
        if arrival <= exchange.first_asked or exchange.first_request in call.instance.request_states:
            event.arrival, event.lag_before = exchange.receipt, exchange.lag_before
            event.preparation = {**exchange.preparation, "http": max(0, arrival - exchange.receipt)}
    launch.record(event)
    return _begin_session(call, front_end, request_id) if getattr(request, "resumable", False) else None


def _begin_session(call: Call, front_end: _FrontEnd, id: str) -> Around:
    yield
    if call.error is None:
        front_end.sessions[id] = _Session(call.instance.request_states[id], front_end.streams)


def adapter_name(lora_request: Any) -> str | None:
    return redacted_name(str(lora_request.lora_name)) if lora_request else None


def group_of(call: Call) -> str | None:
    """In the output processor's `add_request`."""
    return parent.request_id if (parent := call.get("parent_req")) else None


def _answered(call: Call) -> None:
    if front_end := _front_ends.get(id(call.instance)):
        front_end.answer(call["req_state"].request_id, str(call["finish_reason"]), call["req_state"])


def _forgotten(outputs: Any, state: Any) -> None:
    """A session whose input ends after its last output ends only here, and its scheduler is told to abort it."""
    front_end = _front_ends.get(id(outputs))
    if front_end and (session := front_end.sessions.get(state.request_id)):
        reason = str(session.last_reason)
        is_in_a_chunk = state.streaming_input and state.input_chunk_queue is not None
        has_failed = session.last_reason is None or (is_in_a_chunk and reason != "abort")
        front_end.answer(state.request_id, "error" if has_failed else reason)
    elif front_end and front_end.streams is not None:
        front_end.streams.close(state.request_id)
        front_end.unanswered.add(state.request_id)
        launch.flush_soon(front_end.flush)


def _aborted(call: Call) -> Around:
    yield
    if front_end := _front_ends.get(id(call.instance)):
        for request in call.result or ():
            front_end.answer(request, "abort")


def _engine_died(call: Call) -> None:
    if front_end := _front_ends.get(id(call.instance)):
        for request in list(call.instance.request_states):
            front_end.answer(request, "error", error_type=type(call.first).__name__)


def _shut_down(call: Call) -> None:
    """By default the server then kills its cores at once, in the middle of a step or not."""
    front_end = _front_ends.get(id(getattr(call.instance, "output_processor", call.instance)))
    if front_end:
        launch.record(EngineLost(front_end.engine) if call.instance.errored else EngineStopping(front_end.engine, None))


_ASK = ("request_id", "params", "trace_headers")
_OUTPUTS = "vllm.v1.engine.output_processor:OutputProcessor"
HOOKS = [
    Hook("vllm.request.asked", "vllm.v1.engine.llm_engine:LLMEngine.add_request", _asked, _ASK),
    Hook("vllm.request.asked_async", "vllm.v1.engine.async_llm:AsyncLLM.add_request", _asked, _ASK, awaited=True),
    Hook("vllm.async_shutdown", "vllm.v1.engine.async_llm:AsyncLLM.shutdown", _shut_down),
    Hook("vllm.request.received", f"{_OUTPUTS}.add_request", _received, ("request",)),
    Hook(
        "vllm.request.outputs",
        f"{_OUTPUTS}.process_outputs",
        Hot(choose(per_batch.take_up), choose(per_batch.handed_on)),
    ),
    Hook("vllm.request.answered", f"{_OUTPUTS}._update_stats_from_finished", _answered, ("req_state", "finish_reason")),
    Hook("vllm.request.forgotten", f"{_OUTPUTS}._finish_request", Hot(_forgotten), ("req_state",), optional=True),
    Hook("vllm.request.aborted", f"{_OUTPUTS}.abort_requests", _aborted),
    Hook("vllm.request.failed", f"{_OUTPUTS}.propagate_error", _engine_died),
]
