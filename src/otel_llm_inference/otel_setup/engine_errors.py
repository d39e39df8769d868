"""Keeps credentials and prompts out of vLLM's own spans, which our SDK sends though nobody has asked vLLM to trace."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from opentelemetry import trace

_TRACING = "vllm.tracing.otel"
_MAX_SEARCHED_FRAMES = 12
# What may be said of an error's message. Until an adapter gives the rule, nothing is.
message_of: Callable[[BaseException], str] | None = None


def install() -> None:
    """A span cannot be changed once it has ended, so each of vLLM's is prepared as it starts."""
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider  # the SDK reads some variables as it is imported

    class Processor(SpanProcessor):
        def on_start(self, span: Any, parent_context: object = None) -> None:
            if _is_vllms(span):
                span.record_exception = partial(_record_exception, span.record_exception)
                span.set_status = partial(_set_status, span.set_status)

    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(Processor())


def _is_vllms(span: Any) -> bool:
    """vLLM's decorator takes its scope from the function's module, which may be a plugin's or `__main__`."""
    scope = getattr(span.instrumentation_scope, "name", None) or ""
    if scope.startswith("vllm."):
        return True
    if span.attributes.get("code.namespace") != scope:
        return False
    callers = islice(traceback.walk_stack(sys._getframe()), _MAX_SEARCHED_FRAMES)
    return any(frame.f_globals.get("__name__") == _TRACING for frame, _ in callers)


def _message(error: BaseException) -> str:
    with suppress(Exception):  # Ours would take the place of the engine's own error.
        return message_of(error) if message_of else ""
    return ""


def _headline(error: BaseException) -> str:
    return ": ".join(filter(None, (type(error).__name__, _message(error))))


def _record_exception(
    record: Callable[..., None], exception: BaseException, attributes: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Python's own traceback quotes source lines, notes, and every error that led to this one."""
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(exception.__traceback__)
    ]
    stack = "\n".join(["Traceback (most recent call last):", *lines, _headline(exception)])
    safe = {"exception.message": _message(exception), "exception.stacktrace": stack}
    record(exception, {**(attributes or {}), **safe}, *args, **kwargs)


def _set_status(
    set_status: Callable[..., None], status: trace.Status | trace.StatusCode, description: str | None = None
) -> None:
    """The API sets an error's status while it handles that error."""
    code, error = status.status_code if isinstance(status, trace.Status) else status, sys.exception()
    set_status(trace.Status(code, _headline(error) if error is not None and code is trace.StatusCode.ERROR else None))
