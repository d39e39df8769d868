"""The parts of OTLP/JSON that are read. Decoding straight into these is what makes a large recording quick."""

from typing import Annotated

import msgspec

EXPORT_FIELDS = frozenset({"resourceSpans", "resourceMetrics", "resourceLogs", "resourceProfiles"})
_Signed = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Unsigned = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class Malformed(Exception):
    """An error in an export. Its message continues "file, line N: "."""


class TooNew(Malformed):
    """The error for an export with a later schema version than this release reads."""


class _Message(msgspec.Struct, rename="camel", frozen=True, gc=False):
    """The base of OTLP's messages, whose JSON names are in camel case."""


class Value(_Message, frozen=True):
    """OTLP's `AnyValue`."""

    string_value: str | None = None
    int_value: _Signed | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: "Array | None" = None


class Array(_Message, frozen=True):
    """OTLP's `ArrayValue`."""

    values: tuple[Value, ...] = ()


class Pair(_Message, frozen=True):
    """OTLP's `KeyValue`: one attribute."""

    key: str = ""
    value: Value = Value()


class Described(_Message, frozen=True):
    """A resource, or a scope."""

    name: str = ""
    attributes: tuple[Pair, ...] = ()


class Status(_Message, frozen=True):
    """A span's status."""

    message: str = ""


class Span(_Message, frozen=True):
    """A span, as it was exported."""

    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    start_time_unix_nano: _Unsigned = 0
    end_time_unix_nano: _Unsigned = 0
    attributes: tuple[Pair, ...] = ()
    dropped_attributes_count: int = 0
    status: Status = Status()


class Point(_Message, frozen=True):
    """A data point of any kind of metric."""

    start_time_unix_nano: _Unsigned = 0
    time_unix_nano: _Unsigned = 0
    attributes: tuple[Pair, ...] = ()
    as_int: _Signed = 0
    as_double: float = 0
    sum: float = 0
    count: _Unsigned = 0
    min: float | None = None
    max: float | None = None
    bucket_counts: tuple[_Unsigned, ...] = ()
    explicit_bounds: tuple[float, ...] = ()


class Points(_Message, frozen=True):
    """The points of a sum, a gauge or a histogram."""

    aggregation_temporality: int | str = 0
    data_points: tuple[Point, ...] = ()


class Metric(_Message, frozen=True):
    """A metric, whose points are in the field for its kind."""

    name: str = ""
    sum: Points | None = None
    gauge: Points | None = None
    histogram: Points | None = None
    exponential_histogram: Points | None = None


class OfScope(_Message, frozen=True):
    """The spans or metrics of one instrumentation scope."""

    scope: Described = Described()
    spans: tuple[Span, ...] = ()
    metrics: tuple[Metric, ...] = ()


class OfResource(_Message, frozen=True):
    """The spans or metrics of one resource."""

    resource: Described = Described()
    scope_spans: tuple[OfScope, ...] = ()
    scope_metrics: tuple[OfScope, ...] = ()


class Export(_Message, frozen=True):
    """One request to export traces or metrics."""

    resource_spans: tuple[OfResource, ...] = ()
    resource_metrics: tuple[OfResource, ...] = ()


# Not strict, since OTLP/JSON writes 64-bit numbers as strings.
_decoder = msgspec.json.Decoder(Export, strict=False)


def from_line(line: str) -> Export | None:
    """The usual case. For any other, `from_json` does better, or says what is wrong."""
    try:
        export = _decoder.decode(line)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    return export if export.resource_spans or export.resource_metrics else None


def from_json(document: object) -> Export:
    if not isinstance(document, dict):
        raise Malformed("this is JSON, but not an object, so not an OTLP export")
    if document and EXPORT_FIELDS.isdisjoint(document):
        found = ", ".join(key[:30] for key in list(document)[:3])
        raise Malformed(f"this is JSON, but not an OTLP export: it has {found}, and no resourceSpans")
    try:
        return msgspec.convert(document, Export, strict=False)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise Malformed(f"this is not valid OTLP/JSON. {error!s:.300}") from None
