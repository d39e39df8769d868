"""vLLM's API server, up to where it asks the engine, and the errors that it puts in a stream."""

import time
from contextvars import ContextVar
from typing import Any

from otel_llm_inference.capture.server import http
from otel_llm_inference.engines.vllm.serving import front_end
from otel_llm_inference.patching.hook import Around, Call, Hook

_template_began: ContextVar[int] = ContextVar("vllm.template_began", default=0)


def _engine_of(application: Any) -> str | None:
    return front_end.engine_of(getattr(application.state, "engine_client", None))


def _build(call: Call) -> Around:
    yield
    if call.error is None:
        http.adopt(call.result, _engine_of)


def _render_chat(call: Call) -> None:
    """Each renderer applies its template in its own way, and all then tokenize alike."""
    _template_began.set(time.monotonic_ns())


def _tokenize(call: Call) -> Around:
    if (exchange := http.exchange.get()) is None:
        return
    if began := _template_began.get():
        _template_began.set(0)
        exchange.worked("chat_template", began)
    began = time.monotonic_ns()
    yield
    exchange.worked("tokenize", began)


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
HOOKS = [
    Hook("vllm.server.application", "vllm.entrypoints.launchers.app:build_app", _build, optional=True),
    Hook("vllm.server.body", f"{_SERVING}._check_model", http.note_user, optional=True),
    Hook("vllm.server.stream_error", f"{_SERVING}.create_error_response", _build_error, optional=True),
    Hook("vllm.server.failure", _HANDLER, _fail, ("exc",), optional=True, awaited=True),
    Hook("vllm.server.template", f"{_RENDERER}.render_chat_async", _render_chat, optional=True),
    Hook("vllm.server.tokenize", f"{_RENDERER}.tokenize_prompts_async", _tokenize, optional=True, awaited=True),
]
