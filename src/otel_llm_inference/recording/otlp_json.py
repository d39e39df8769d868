"""Turns an OTLP protobuf request into OTLP/JSON, the form that is recorded and read."""

import base64
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

Export = dict[str, Any]

SIGNALS: dict[str, type[Message]] = {
    "traces": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "logs": ExportLogsServiceRequest,
}
_ID_FIELDS = frozenset({"traceId", "spanId", "parentSpanId"})


def from_protobuf(signal: str, body: bytes) -> Export:
    """OTLP/JSON is protobuf's own JSON, except that enums are integers and ids are hex."""
    export = MessageToDict(SIGNALS[signal].FromString(body), use_integers_for_enums=True)
    _ids_to_hex(export)
    return export


def _ids_to_hex(message: dict[str, Any]) -> None:
    for field, value in message.items():
        if field in _ID_FIELDS:
            message[field] = base64.b64decode(value).hex()
        elif field != "attributes":  # most of the data, and no id is in there
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, dict):
                    _ids_to_hex(inner)
