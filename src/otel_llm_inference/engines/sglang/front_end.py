"""Requests as their clients see them, from the tokenizer manager and the HTTP server round it."""

import sys
from itertools import compress
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.front_end import caller_context, session_of, tenant_of
from otel_llm_inference.capture.server import blocking, event_loop, http, thread_pools
from otel_llm_inference.capture.server.hand_on import Streams
from otel_llm_inference.engines.sglang import config
from otel_llm_inference.engines.sglang.warmup_requests import WarmupRequests
from otel_llm_inference.engines.sglang.watch import HEALTH_CHECK, reason_of
from otel_llm_inference.journal.events import EngineLost, EngineStopping, RequestReceived
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import ById
from otel_llm_inference.redaction import redacted_name

_streams: ById[Streams] = ById()  # by tokenizer manager, or detokenizer
_warmups: WarmupRequests | None = None  # only in a server


def _build(call: Call) -> None:
    _streams.attach(call.instance, Streams(config.introduce(call["port_args"])))


def _generate_blocking(call: Call) -> Around:
    """The result is a list for several prompts, and a generator for a stream."""
    streams = _streams.get(id(call.instance.tokenizer_manager))
    return blocking.watch(lambda: streams.engine if streams and isinstance(call.result, dict) else None)


def _serve(call: Call) -> None:
    global _warmups
    if streams := _streams.get(id(manager := call.first.tokenizer_manager)):  # else it routes for tokenizer workers
        http.adopt(sys.modules["sglang.srt.entrypoints.http_server"].app, lambda application: streams.engine)
        _warmups = WarmupRequests(manager.tokenizer, config.of("parallel").num_dp_ranks)
        event_loop.wait_for_client()  # its start-up ends with a full garbage collection on the loop
        thread_pools.watch_pool_of("_convert_to_internal_request", "tokenizer_wait")
        if (processor := getattr(manager, "mm_processor", None)) is not None:
            thread_pools.watch(getattr(processor, "io_executor", None), "media_wait")
            patcher.apply_to_class_of(processor, [_MEDIA])


def _receive(manager: Any, rid: str) -> None:
    if (state := manager.rid_to_state.get(rid)) is None or rid.startswith(HEALTH_CHECK):
        return
    streams, exchange, asked = _streams[id(manager)], http.exchange.get(), state.obj
    given, arrival = asked.external_trace_header, int(state.time_stats.created_time * 1e9)
    context = caller_context(given or (exchange.headers() if exchange else None))
    event = RequestReceived(
        streams.engine, rid, rid, arrival, context, lora=asked.lora_path and redacted_name(asked.lora_path)
    )
    event.tenant = tenant_of(exchange, event.lora, given)
    event.session = session_of(exchange, getattr(asked, "session_id", None))
    if exchange is not None:  # else its caller takes the outputs when it likes
        event.is_streamed = bool(getattr(asked, "stream", False))  # the others' tokens come here only now and then
        exchange.receive(event, streams)
        event_loop.client_arrived(exchange.receipt)
    launch.record(event)


def _send(call: Call) -> None:
    for tokenized in call.first if isinstance(call.first, list) else [call.first]:
        if not (_warmups and _warmups.take(tokenized.input_ids, tokenized.sampling_params, tokenized.mm_inputs)):
            _receive(call.instance, tokenized.rid)


def _answer(manager: Any, rid: str, finish: dict[str, Any] | None, tokens: int | None) -> None:
    if rid in manager.rid_to_state:
        error_type = str(int(finish["status_code"])) if finish and finish.get("status_code") else None
        _streams[id(manager)].answer(rid, reason_of(finish), tokens, error_type)


def _hand_on(call: Call) -> Around:
    streams, outputs = _streams[id(call.instance)], call.first
    if is_streaming := bool(streams.last):
        streams.take_up(outputs.rids)
    for at, finish in compress(enumerate(outputs.finished_reasons), outputs.finished_reasons):
        counts = getattr(outputs, "completion_tokens", None)
        _answer(call.instance, outputs.rids[at], finish, counts[at] if counts else None)
    if is_streaming:
        yield
        streams.done()


def _abort(call: Call) -> None:
    _answer(call.instance, call.first.rid, call.first.finished_reason, None)


def _fail(call: Call) -> None:
    """Those that have been sent are aborted, and so answered later."""
    manager, error = call.instance, sys.exception()
    reason, error_type = ("error", type(error).__name__) if isinstance(error, Exception) else ("abort", None)
    if isinstance(error, ValueError) and http.exchange.get():  # which the server answers with a status
        error_type = str(int(getattr(error, "status_code", 400)))
    for rid, state in call.first.items():
        if manager.rid_to_state.get(rid) is state and not state.dispatched:
            _receive(manager, rid)
            _streams[id(manager)].answer(rid, reason, None, error_type, is_refusal=True)


def _shut_down(call: Call) -> None:
    """It kills its schedulers, in the middle of a step or not."""
    if streams := _streams.get(id(getattr(call.instance, "tokenizer_manager", None))):
        launch.record(EngineStopping(streams.engine, None))


def _drained(call: Call) -> None:
    for streams in _streams.values():
        launch.record(EngineStopping(streams.engine, None))


def _child_failed(call: Call) -> None:
    engine = _streams[id(manager := call.instance.tokenizer_manager)].engine
    is_idle_stop = manager.gracefully_exit and not manager.rid_to_state  # as when the whole group gets a SIGTERM
    launch.record(EngineStopping(engine, None) if is_idle_stop else EngineLost(engine))


def _detokenizer_failed(call: Call) -> None:  # it tidies up only while it handles an error
    launch.record(EngineStopping(_streams[id(call.instance)].engine, type(sys.exception()).__name__))


_DETOKENIZER = "sglang.srt.managers.detokenizer_manager:DetokenizerManager"
_MODULE = "sglang.srt.managers.tokenizer_manager"
_MANAGER = f"{_MODULE}:TokenizerManager"
_OPENAI = "sglang.srt.entrypoints.openai.serving_base:OpenAIServingBase"
_MEDIA = Hook(
    "sglang.server.media",
    "process_mm_data_async",
    lambda _: http.time_work("media_preprocess"),
    optional=True,
    awaited=True,
)
HOOKS = [
    Hook("sglang.front_end", f"{_MANAGER}.__init__", _build, ("port_args",)),
    Hook("sglang.server", "sglang.srt.entrypoints.http_server:set_global_state", _serve),
    Hook("sglang.server.body", f"{_OPENAI}.handle_request", http.note_user),
    Hook("sglang.server.stream_error", f"{_OPENAI}.create_streaming_error_response", http.fail_stream),
    Hook("sglang.server.resume", f"{_MANAGER}.continue_generation", http.resume),
    Hook("sglang.request.send", f"{_MANAGER}._send_one_request", _send),
    Hook("sglang.request.send_batch", f"{_MANAGER}._send_batch_request", _send),
    Hook("sglang.request.outputs", f"{_MANAGER}._handle_batch_output", _hand_on, awaited=True),
    Hook("sglang.request.aborted", f"{_MANAGER}._handle_abort_req", _abort),
    Hook("sglang.request.failed", f"{_MANAGER}._release_req_states_on_failure", _fail),
    Hook("sglang.detokenizer", f"{_DETOKENIZER}.__init__", _build, ("port_args",)),
    Hook("sglang.detokenizer.failed", f"{_DETOKENIZER}.maybe_clear_socket_mapping", _detokenizer_failed),
    Hook("sglang.blocking_call", "sglang.srt.entrypoints.engine:Engine.generate", _generate_blocking),
    Hook("sglang.shutdown", "sglang.srt.entrypoints.engine:Engine.shutdown", _shut_down),
    Hook("sglang.terminate", f"{_MODULE}:wait_for_schedulers_to_exit", _drained),
    Hook("sglang.lost", f"{_MODULE}:SignalHandler.running_phase_sigquit_handler", _child_failed),
]
