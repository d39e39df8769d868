"""Turns what Jaeger and Tempo give out into OTLP/JSON. It holds chosen traces, and no metrics."""

import base64
import json
from collections import defaultdict
from typing import Any

from otel_llm_inference.report.load.otlp import Malformed
from otel_llm_inference.schema import registry

_ARRAYS = frozenset(name for name, each in registry.ATTRIBUTES.items() if each.type.endswith("[]"))
_IDS = "traceId", "spanId", "parentSpanId"
_KINDS = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
_Json = dict[str, Any]


def as_otlp(document: object) -> _Json | None:
    """None if it is no such thing."""
    if not isinstance(document, dict):
        return None
    inner = document.get("result") or document.get("trace") or document
    try:
        if isinstance(data := document.get("data"), list) and data and all("spans" in each for each in data):
            return {"resourceSpans": [each for trace in data for each in _from_jaeger(trace)]}
        if "spans" in document and "processes" in document:
            return {"resourceSpans": _from_jaeger(document)}
        if isinstance(inner, dict) and ("batches" in inner or (inner is not document and "resourceSpans" in inner)):
            return {"resourceSpans": [*map(_from_batch, inner.get("batches") or inner.get("resourceSpans") or ())]}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise Malformed(f"this looks like Jaeger's or Tempo's JSON, but is not valid: {error!r:.100}") from None
    return None


def _from_jaeger(trace: _Json) -> list[_Json]:
    """The form that its pages use and download. Times are in microseconds."""
    grouped = defaultdict(list)
    for span in trace["spans"]:
        tags = {tag["key"]: tag.get("value") for tag in span.get("tags") or ()}
        start, length = _nanoseconds("startTime", span["startTime"]), _nanoseconds("duration", span.get("duration", 0))
        parents = (each["spanID"] for each in span.get("references") or () if each["refType"] == "CHILD_OF")
        grouped[span["processID"], tags.get("otel.scope.name") or tags.get("otel.library.name") or ""].append(
            {
                "name": span["operationName"],
                "traceId": span["traceID"].zfill(32),
                "spanId": span["spanID"],
                "parentSpanId": next(parents, ""),
                "startTimeUnixNano": start,
                "endTimeUnixNano": start + length,
                "attributes": _pairs(tags),
                "status": {"message": tags.get("otel.status_description", "")},
            }
        )
    resources = {
        key: {"service.name": each.get("serviceName")}
        | {tag["key"]: tag.get("value") for tag in each.get("tags") or ()}
        for key, each in trace["processes"].items()
    }
    return [
        {
            "resource": {"attributes": _pairs(resources[process])},
            "scopeSpans": [{"scope": {"name": scope}, "spans": spans}],
        }
        for (process, scope), spans in grouped.items()
    ]


def _nanoseconds(field: str, microseconds: Any) -> int:
    try:
        return int(microseconds) * 1000
    except (OverflowError, TypeError, ValueError):
        raise Malformed(f"a span's {field} is {microseconds!r:.30}, which is not a number of microseconds") from None


def _from_batch(batch: _Json) -> _Json:
    scopes = []
    for each in batch.get("scopeSpans") or batch.get("instrumentationLibrarySpans") or ():
        spans = [
            span
            | {key: _hex(span.get(key) or "") for key in _IDS}
            | {"attributes": [*map(_restored, span.get("attributes") or ())]}
            for span in each.get("spans") or ()
        ]
        scopes.append({"scope": each.get("scope") or each.get("instrumentationLibrary") or {}, "spans": spans})
    return {"resource": batch.get("resource") or {}, "scopeSpans": scopes}


def _hex(id: str) -> str:
    """Tempo's API writes ids in base64."""
    return base64.b64decode(id).hex() if id.endswith("=") else id


def _restored(pair: _Json) -> _Json:
    text = pair.get("value", {}).get("stringValue")
    return _pairs({pair["key"]: text})[0] if text is not None and pair["key"] in _ARRAYS else pair


def _pairs(values: _Json) -> list[_Json]:
    """Jaeger keeps an array as JSON text."""
    return [
        {"key": key, "value": _value(json.loads(value) if key in _ARRAYS and isinstance(value, str) else value)}
        for key, value in values.items()
    ]


def _value(value: object) -> _Json:
    if isinstance(value, list):
        return {"arrayValue": {"values": [*map(_value, value)]}}
    return {_KINDS[type(value)]: value} if type(value) in _KINDS else {}
