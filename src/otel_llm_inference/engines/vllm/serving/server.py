"""vLLM's API server, up to where it asks the engine, and the errors that it puts in a stream."""

import sys
import time
from contextvars import ContextVar
from typing import Any

from otel_llm_inference.capture.server import http, thread_pools
from otel_llm_inference.engines.vllm.serving import front_end
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import ById

_template_began: ContextVar[int] = ContextVar("vllm.template_began", default=0)
_RESPONSE_PREFIXES = {"chat": "chatcmpl", "text_completion": "cmpl"}
_has_media_hooks: ById[bool] = ById()  # by renderer


def _engine_of(application: Any) -> str | None:
    return front_end.engine_of(getattr(application.state, "engine_client", None))


def _build(call: Call) -> Around:
    yield
    if call.error is None:
        http.adopt(call.result, _engine_of)


def _take_body(call: Call) -> None:
    http.note_user(call)
    if (exchange := http.exchange.get()) is not None:
        exchange.caller.holder.id = _response_id(call.instance, call.first, exchange)
    if renderer := getattr(call.instance, "renderer", None):
        _watch_threads(renderer)


def _response_id(handler: Any, body: Any, exchange: http.Exchange) -> str | None:
    """Most handlers work it out only once the prompt is tokenized, which is too late for those who wait behind it."""
    given = getattr(body, "request_id", None)
    if exchange.scope["path"].endswith("/responses"):
        return given
    prefix = getattr(handler, "request_id_prefix", None) or _RESPONSE_PREFIXES.get(exchange.operation)
    if (base := exchange.header(b"x-request-id")) is None:
        base = given
    return f"{prefix}-{base}" if prefix and base else None


def _watch_threads(renderer: Any) -> None:
    """For each request, since the renderer replaces its pool when a chat template hangs."""
    pool = getattr(renderer, "_executor", None)
    thread_pools.watch(getattr(pool, "_inner", pool), "tokenizer_wait")
    if getattr(renderer, "mm_processor", None) is not None and id(renderer) not in _has_media_hooks:
        _has_media_hooks.attach(renderer, True)
        loaders = getattr(sys.modules.get("vllm.multimodal.media.connector"), "global_thread_pool", None)
        thread_pools.watch(loaders, "media_wait")
        thread_pools.watch(getattr(renderer, "_mm_executor", None), "media_wait")
        patcher.apply_on_import(MEDIA_HOOKS)


def _load_media(call: Call) -> Around | None:
    return http.time_work("media_load") if call.instance._items_by_modality else None


def _preprocess_media(call: Call) -> Around | None:
    return http.time_work("media_preprocess") if call["prompt"].get("multi_modal_data") else None


def _render_chat(call: Call) -> None:
    """Each renderer applies its template in its own way, and all then tokenize alike."""
    _template_began.set(time.monotonic_ns())


def _tokenize(call: Call) -> Around:
    if (exchange := http.exchange.get()) is not None and (began := _template_began.get()):
        _template_began.set(0)
        exchange.worked("chat_template", began)
    if thread_pools.caller.get() is not None:  # /tokenize checks no model, and may be the first to take a thread
        _watch_threads(call.instance)
    return http.time_work("tokenize")


def _fail(call: Call) -> Around:
    yield
    if call.error is None:
        http.fail_unless_sent(call["exc"], int(call.result.status_code))


def _build_error(call: Call) -> Around:
    """Chat streams yield what this returns, and the others make their error chunk from it."""
    yield
    if call.error is None:
        http.fail(call.result.error.message, int(call.result.error.code))


_HANDLER = "vllm.entrypoints.serve.exception_handling.handlers.exception:exception_handler"
_SERVING = "vllm.entrypoints.serve.engine.serving:BaseServing"
_RENDERER = "vllm.renderers.base:BaseRenderer"
_TRACKER = "vllm.renderers.chat_utils.item_tracker:AsyncMultiModalItemTracker"
MEDIA_HOOKS = [
    Hook("vllm.server.media_load", f"{_TRACKER}.resolve_items", _load_media, optional=True, awaited=True),
    Hook(
        "vllm.server.media_preprocess",
        f"{_RENDERER}._process_tokens_async",
        _preprocess_media,
        ("prompt",),
        optional=True,
        awaited=True,
    ),
]
HOOKS = [
    Hook("vllm.server.application", "vllm.entrypoints.launchers.app:build_app", _build, optional=True),
    Hook("vllm.server.body", f"{_SERVING}._check_model", _take_body, optional=True),
    Hook("vllm.server.stream_error", f"{_SERVING}.create_error_response", _build_error, optional=True),
    Hook("vllm.server.failure", _HANDLER, _fail, ("exc",), optional=True, awaited=True),
    Hook("vllm.server.template", f"{_RENDERER}.render_chat_async", _render_chat, optional=True),
    Hook("vllm.server.tokenize", f"{_RENDERER}.tokenize_prompts_async", _tokenize, optional=True, awaited=True),
]
