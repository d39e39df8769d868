"""Spans in protobuf's wire format, as the field `spans` of an OTLP ScopeSpans.

Setting a message's fields one by one takes three times as long. A test holds the result equal to the SDK's.
"""

import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from otel_llm_inference.reporter.otel.span import Span

# Each is a field's number and wire type, from opentelemetry/proto/trace/v1/trace.proto and common.proto.
_SPANS, _TRACE_STATE, _NAME, _ATTRIBUTES, _LINKS, _STATUS = b"\x12", b"\x1a", b"\x2a", b"\x4a", b"\x6a", b"\x7a"
_RESOURCE_SPANS, _SCOPE_SPANS, _DROPPED_ATTRIBUTES = b"\x0a", b"\x12", b"\x50"
_TRACE_ID, _SPAN_ID, _PARENT_ID = b"\x0a\x10", b"\x12\x08", b"\x22\x08"  # with their lengths
_START, _END, _MESSAGE, _KEY, _VALUE, _ELEMENT = 0x39, 0x41, b"\x12", b"\x0a", b"\x12", b"\x0a"
_STRING, _BOOL, _INT, _DOUBLE, _ARRAY = b"\x0a", b"\x10", b"\x18", 0x21, b"\x2a"
_INTERNAL_AND_LOCAL, _REMOTE, _ERROR = b"\x30\x01\x85\x01\x00\x01\x00\x00", b"\x35\x00\x03\x00\x00", b"\x18\x02"

_times, _double = struct.Struct("<BQBQ").pack, struct.Struct("<Bd").pack
_bare_double = struct.Struct("<d").pack
_double_element = struct.Struct("<3sd").pack
_DOUBLE_ELEMENT = _ELEMENT + bytes([9, _DOUBLE])


@lru_cache(4096)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(tag: bytes, payload: bytes) -> bytes:
    return b"".join((tag, _varint(len(payload)), payload))


def _text(tag: bytes, value: str) -> bytes:
    encoded = value.encode("utf-8", "backslashreplace")  # a lone surrogate is not UTF-8
    return b"".join((tag, _varint(len(encoded)), encoded))


def _any_value(value: Any) -> bytes:
    if isinstance(value, str):
        return _text(_STRING, value)
    if isinstance(value, float):
        return _double(_DOUBLE, value)
    if isinstance(value, bool):
        return _BOOL + _varint(int(value))
    if isinstance(value, int):
        return _INT + _varint(value % (1 << 64)) if -(1 << 63) <= value < 1 << 63 else _text(_STRING, str(value))
    if value and isinstance(value[0], float):
        return _field(_ARRAY, b"".join([_double_element(_DOUBLE_ELEMENT, each) for each in value]))
    return _field(_ARRAY, b"".join(map(_element, value)))


@lru_cache(4096, typed=True)
def _element(value: Any) -> bytes:
    """Counts of blocks and the ids of a batch recur from span to span."""
    return _field(_ELEMENT, _any_value(value))


_named = lru_cache(1024)(_text)


def _attribute(key: str, value: Any) -> bytes:
    encoded = _any_value(value)
    return _field(_ATTRIBUTES, b"".join((_named(_KEY, key), _VALUE, _varint(len(encoded)), encoded)))


_recurring_attribute = lru_cache(4096, typed=True)(_attribute)


@lru_cache(1024)
def _before_double(key: str) -> bytes:
    return _attribute(key, 0.0)[:-8]


def request(resource: bytes, scope: bytes, spans: bytes) -> bytes:
    """An ExportTraceServiceRequest, from the fields of its one ResourceSpans and its one ScopeSpans."""
    return _field(_RESOURCE_SPANS, resource + _field(_SCOPE_SPANS, scope + spans))


def encode(spans: Iterable[Span], epoch: int) -> bytes:
    encoded = []
    for span in spans:
        parts = [_TRACE_ID, span.trace_id.to_bytes(16), _SPAN_ID, span.span_id.to_bytes(8), _named(_NAME, span.name)]
        parts += _times(_START, epoch + span.start, _END, epoch + span.end), _INTERNAL_AND_LOCAL
        if span.parent_id is not None:
            parts += _PARENT_ID, span.parent_id.to_bytes(8)
        for key, value in span.attributes.items():
            if (kind := type(value)) is float:
                parts += _before_double(key), _bare_double(value)
            else:
                parts.append(_attribute(key, value) if kind is list else _recurring_attribute(key, value))
        if span.error is not None:
            parts.append(_field(_STATUS, _text(_MESSAGE, span.error) + _ERROR))
        if span.dropped_attributes:
            parts += _DROPPED_ATTRIBUTES, _varint(span.dropped_attributes)
        if span.state:
            parts.append(_text(_TRACE_STATE, span.state.to_header()))
        for trace_id, span_id in span.links:
            parts.append(_field(_LINKS, _TRACE_ID + trace_id.to_bytes(16) + _SPAN_ID + span_id.to_bytes(8) + _REMOTE))
        encoded.append(_field(_SPANS, b"".join(parts)))
    return b"".join(encoded)
