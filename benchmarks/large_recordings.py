"""Large recordings, made of a sample's real requests, steps and preemptions, repeated with new ids and later times."""

import json
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from otel_llm_inference.report.load import decoding, files, otlp
from otel_llm_inference.schema import attr, registry, span
from otel_llm_inference.store import contents, folder

SAMPLES = Path(__file__).resolve().parents[1] / "tests/samples"
FIRST_RELEASE = SAMPLES / "recording-v1/traces-000001.jsonl"
CHATS = SAMPLES / "tuning/chats/traces-000001.jsonl.gz"
REPEATED = span.REQUEST, span.STEP, span.PREEMPTION
REQUESTS = 100_000
SECONDS_APART = 0.3
SPANS_IN_EXPORT = 512  # as the SDK sends
_IDS = attr.REQUEST_ID, attr.RESPONSE_ID, attr.PREFIX_ID, attr.DELAYED_BY_IDS, attr.DELAYED_BY_RESPONSES


def _renamed(value: dict, number: int) -> dict:
    if "arrayValue" in value:
        return {"arrayValue": {"values": [_renamed(each, number) for each in value["arrayValue"]["values"]]}}
    return {"stringValue": value["stringValue"] and f"{number}-{value['stringValue']}"}


def _copy(found: dict, number: int, seconds_apart: float) -> dict:
    ids = {key: f"{number:06x}{found[key][6:]}" for key in ("traceId", "spanId", "parentSpanId") if key in found}
    shift = round(number * seconds_apart * 1e9)
    times = {key: str(int(found[key]) + shift) for key in ("startTimeUnixNano", "endTimeUnixNano")}
    attributes = [
        each | {"value": _renamed(each["value"], number)} if each["key"] in _IDS else each
        for each in found.get("attributes", ())
    ]
    return found | ids | times | {"attributes": attributes}


def write_json(path: Path, requests: int, sample: Path = FIRST_RELEASE, seconds_apart: float = SECONDS_APART) -> int:
    """Returns the number of requests, which is rounded up to whole copies."""
    with files.open_text(sample) as (stream, _):
        text = stream.read()
    ours = [
        (of_resource["resource"], scoped)
        for line in text.splitlines()
        for of_resource in json.loads(line).get("resourceSpans", ())
        for scoped in of_resource["scopeSpans"]
        if scoped["scope"]["name"] == registry.SCOPE
    ]
    spans = [each for _, scoped in ours for each in scoped["spans"] if each["name"].startswith(REPEATED)]
    in_each = sum(each["name"] == span.REQUEST for each in spans)
    copies = -(-requests // in_each)
    with open(path, "w") as file:
        file.write(text)
        copied = (_copy(each, number, seconds_apart) for number in range(1, copies) for each in spans)
        while batch := [*islice(copied, SPANS_IN_EXPORT)]:
            export = {"resource": ours[0][0], "scopeSpans": [{"scope": ours[0][1]["scope"], "spans": batch}]}
            print(json.dumps({"resourceSpans": [export]}, separators=(",", ":")), file=file)
    return copies * in_each


def _batches(source: Path) -> Iterator[contents.Spans]:
    with open(source) as file:
        for export in map(otlp.from_line, file):
            shapes, spans = {}, []
            for each in (it for of in export.resource_spans for scoped in of.scope_spans for it in scoped.spans):
                known = decoding.attributes_of(each.attributes)
                ids = each.trace_id, each.span_id, each.parent_span_id
                times = each.start_time_unix_nano, each.end_time_unix_nano
                shape = shapes.setdefault(tuple(known), len(shapes))
                spans.append(contents.StoredSpan(each.name, *ids, *times, shape, tuple(known.values())))
            yield contents.Spans([*shapes], spans)


def write_stored(path: Path, source: Path) -> None:
    """The spans of a JSON file in the files that `run` writes, with a chunk for each export and no metrics."""
    nothing, batches = contents.Spans([], []), _batches(source)
    preamble = contents.Preamble("large", registry.VERSION, {}, {}, nothing)
    with closing(folder.Folder(path, "large", folder.Limits(1 << 30))) as where:
        batch, number = next(batches), 0
        while batch:
            following, until = next(batches, None), max(each.end for each in batch.spans)
            count = sum(each.name == span.REQUEST for each in batch.spans)
            packed = map(contents.pack, (batch, nothing, []))
            chunk = contents.Chunk("large", number, until - 1, until, 0, not following, count, b"", *packed)
            where.add(chunk, preamble)
            batch, number = following, number + 1
