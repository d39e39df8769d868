"""Writes a window of a store as one file: a recording of its own, or OTLP/JSON lines."""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from otel_llm_inference.recording.folder import MARKS_NAME
from otel_llm_inference.report.load import files, otlp, stored
from otel_llm_inference.report.load.selection import Index, Stretch
from otel_llm_inference.report.wording import counted, moment
from otel_llm_inference.schema import attr, metric, registry, span
from otel_llm_inference.store import contents, segment
from otel_llm_inference.store.contents import Labels, Spans, StoredSpan
from otel_llm_inference.version import __version__

_CUMULATIVE, _INTERNAL, _ERROR = 2, 1, 2
_RECEIVED = re.compile(r"(traces|metrics|logs)-\d{6,}\.jsonl")
Parts = Sequence[tuple[Index, Stretch]]


def as_recording(parts: Parts, out: BinaryIO) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with closing(segment.Writer(path := Path(folder, "saved"))) as writer:
            for index, stretch in parts:
                # Only the baseline's totals are needed, and its requests are outside the window.
                empty = {"request_count": 0, "names": b"", "requests": b"", "incidents": b""}
                chunks = [replace(it, **empty) for it in index.chunks([stretch.baseline] if stretch.baseline else [])]
                chunks += index.chunks(stretch.places)
                if chunks:
                    chunks[-1].is_last = stretch.is_whole
                    writer.add(chunks, contents.pack(stretch.preamble))
        with open(path, "rb") as saved:
            shutil.copyfileobj(saved, out)


def summary(parts: Parts, copied: Sequence[Path]) -> str:
    """What a file of these holds. The copied lines are never parsed, so their requests are not counted."""
    places = [place for _, stretch in parts for place in stretch.places]
    said = [f"the OTLP/JSON lines of {counted(len(copied), 'file')}"] if copied else []
    if places:
        since, until = moment(min(each.since for each in places)), moment(max(each.until for each in places))
        requests = counted(sum(each.request_count for each in places), "request")
        said.insert(0, f"{requests} ({since:%Y-%m-%d %H:%M:%S} to {until:%Y-%m-%d %H:%M:%S} UTC)")
    return " and ".join(said) or "no requests"


def lines_of_run(paths: Sequence[Path]) -> list[Path]:
    """The files in which `run` keeps its marks and what its receiver got. They are OTLP/JSON lines already."""
    return [each for each in files.find(paths) if each.name == MARKS_NAME or _RECEIVED.fullmatch(each.name)]


def as_otlp(parts: Parts, out: BinaryIO, copied: Sequence[Path] = ()) -> None:
    described: set[str] = set()
    for index, stretch in parts:
        for export in exports(index, stretch, described):
            out.write(json.dumps(export, separators=(",", ":")).encode() + b"\n")
    for path in copied:
        with open(path, "rb") as file:
            out.writelines(line if line.endswith(b"\n") else line + b"\n" for line in file)


def exports(index: Index, stretch: Stretch, described: set[str]) -> Iterator[dict[str, Any]]:
    """Gauges are as they were sampled. Counters and histograms come once, at the end, with the window's totals.

    `described` gains the ids of the spans that a reporter's successor may repeat, so that none comes twice.
    """
    preamble = stretch.preamble
    scope = {
        "name": registry.SCOPE,
        "version": __version__,
        "attributes": _pairs([(registry.VERSION_KEY, preamble.schema_version), (registry.MARKS_END_KEY, True)]),
    }

    def export(kind: str, items: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        scoped = {"scope": scope, kind.lower(): items}
        of_resource = {"resource": {"attributes": _pairs(preamble.resource.items())}, f"scope{kind}": [scoped]}
        yield from [{f"resource{kind}": [of_resource]}] if items else []

    written: set[int] = set()

    def spans(found: Sequence[tuple[Spans, StoredSpan]], step: int) -> Iterator[dict[str, Any]]:
        written.update(hash((it.trace_id, it.span_id)) for _, it in found)
        described.update(it.span_id for _, it in found if not it.name.startswith(span.REQUEST))
        return export("Spans", [_span(batch, it, step) for batch, it in found])

    for step, batches, points in stored.unpacked(index, stretch, registry.METRICS):
        yield from spans([(batch, it) for batch in batches for it in batch.spans], step)
        if step and points:
            points = [(metric.CLOCK_STEP.name, (), replace(points[0][2], as_double=step / 1e9)), *points]
        by_name = groupby(sorted(points, key=lambda each: each[0]), lambda each: each[0])
        yield from export("Metrics", [_metric(name, [each[1:] for each in group]) for name, group in by_name])
    earlier = [(batch, it) for batch in preamble.batches for it in batch.spans if it.span_id not in described]
    yield from spans([(batch, it) for batch, it in earlier if it.name not in (span.STALL, span.COMPILE)], 0)
    # A reader of these lines can then tell if some have gone missing.
    since, until = stretch.places[0].since, stretch.places[-1].until
    count = otlp.Point(start_time_unix_nano=since, time_unix_nano=until, as_double=len(written))
    yield from export("Metrics", [_metric(metric.SPANS.name, [((), count)])])


def _span(batch: Spans, found: StoredSpan, clock_step: int) -> dict[str, Any]:
    step = [(attr.CLOCK_STEP, clock_step / 1e9)] if clock_step else []
    return {
        "name": found.name,
        "kind": _INTERNAL,
        "traceId": found.trace_id,
        "spanId": found.span_id,
        **({"parentSpanId": found.parent_id} if found.parent_id else {}),
        "startTimeUnixNano": str(found.start),
        "endTimeUnixNano": str(found.end),
        "attributes": _pairs([*step, *batch.attributes(found)]),
        **({"links": [{"traceId": trace, "spanId": own} for trace, own in found.links]} if found.links else {}),
        **({"status": {"code": _ERROR, "message": found.error}} if found.error is not None else {}),
    }


def _metric(name: str, points: Sequence[tuple[Labels, otlp.Point]]) -> dict[str, Any]:
    declared = registry.METRICS[name]
    data: dict[str, Any] = {"dataPoints": [_point(*each) for each in points]}
    field = declared.kind if declared.kind in ("gauge", "histogram") else "sum"
    data |= {"aggregationTemporality": _CUMULATIVE} if field != "gauge" else {}
    data |= {"isMonotonic": True} if declared.kind == "counter" else {}
    return {"name": name, "unit": declared.unit, field: data}


def _point(labels: Labels, point: otlp.Point) -> dict[str, Any]:
    found: dict[str, Any] = {"attributes": _pairs(labels), "timeUnixNano": str(point.time_unix_nano)}
    found |= {"startTimeUnixNano": str(point.start_time_unix_nano)} if point.start_time_unix_nano else {}
    if not point.bucket_counts:
        return found | {"asDouble": point.as_double}
    found |= {"min": point.min, "max": point.max} if point.max is not None else {}
    buckets = {"bucketCounts": [*map(str, point.bucket_counts)], "explicitBounds": point.explicit_bounds}
    return found | {"sum": point.sum, "count": str(point.count), **buckets}


def _pairs(attributes: Iterable[tuple[str, object]]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(each)} for key, each in attributes]


def _value(value: object) -> dict[str, Any]:
    if isinstance(value, tuple):
        return {"arrayValue": {"values": [*map(_value, value)]}}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, float):
        return {"doubleValue": value} if math.isfinite(value) else {}
    return {"intValue" if isinstance(value, int) else "stringValue": str(value)}
