"""The standard `OTEL_*` variables for batching and for limits on spans."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace
from opentelemetry.sdk.trace import SpanLimits

from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel.delivery import Attempt
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Batching, Sink

_MORE_THAN_WE_HAVE = 128


def _positive(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text)):
        logger.warning("%s=%r is not a positive whole number. Using the default, %d.", variable, text, default)
        return default
    return int(text or default)


def batching() -> Batching:
    default = Batching()
    return Batching(
        _positive("OTEL_BSP_MAX_QUEUE_SIZE", default.queued_spans),
        _positive("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", default.batch_spans),
        _positive("OTEL_BSP_SCHEDULE_DELAY", round(default.delay_seconds * 1000)) / 1000,
    )


def limited(sink: Sink) -> Sink:
    try:
        limits = SpanLimits()
    except ValueError as error:
        logger.warning("The limits on spans are ignored: %s", error)
        return sink
    count, links, length = limits.max_span_attributes, limits.max_links, limits.max_span_attribute_length
    if length is None and all(most is None or most >= _MORE_THAN_WE_HAVE for most in (count, links)):
        return sink

    def cut(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(cut, value))
        return value[:length] if isinstance(value, str) else value

    def limit(span: Span) -> Span:
        attributes = {key: cut(value) for key, value in islice(span.attributes.items(), count)}
        dropped = len(span.attributes) - len(attributes)
        return replace(span, attributes=attributes, links=span.links[:links], dropped_attributes=dropped)

    def send(spans: Iterable[Span], epoch: int) -> bool | Iterator[Attempt]:
        return sink(map(limit, spans), epoch)

    return send
