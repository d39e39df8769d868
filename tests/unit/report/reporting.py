"""Calls the command in this process, and builds the small exports that a real run cannot be made to give."""

import itertools
import json
import re
from pathlib import Path

from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.schema import registry

SAMPLES = Path(__file__).parents[2] / "samples"
# tests/support/programs/vllm_offline.py on vLLM 0.35, with paths made relative and the host renamed.
RECORDING = SAMPLES / "recording-v1"
ENGINE = {"engine.name": "made-up", "engine.index": 0, "gen_ai.request.model": "tiny"}
_FIGURE = re.compile(r"(?:at least )?(?<![\w.-])\d+(?:,\d{3})*(?:\.\d+)?(?:%| (?:m?s|[KMG]iB)\b)?(?![\w-])")
_EPOCH = 1_800_000_000
_ids = itertools.count(1)


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def data(*paths):
    result = report("--json", *paths)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def findings_by_name(found):
    return {each["name"]: each for each in found["findings"]}


def explained(id, *paths):
    result = CliRunner().invoke(main, ["explain", "--json", id, *map(str, paths)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["requests"][0]


def words(text):
    return " ".join(text.split())


def figures(text):
    """The numbers in a text, each with its unit and whether it is a lower bound, whatever their order."""
    return sorted(_FIGURE.findall(words(text)))


def said(finding):
    return " ".join([finding["summary"], *finding["evidence"], finding["advice"]])


def missing(text, *facts):
    """Those of these figures, ids and flags that the text does not give whole: 12 is not in 112, 12.5 or 12 s."""

    def is_given(fact):
        if _FIGURE.fullmatch(fact):
            return fact in figures(text)
        return re.search(rf"(?<![\w-]){re.escape(fact)}(?![\w-])", words(text))

    return [fact for fact in facts if not is_given(fact)]


def section(text, heading):
    """The terminal's text beside a heading."""
    (found,) = re.findall(rf"^{heading:<10} +(.*(?:\n +.*)*)", text, re.MULTILINE)
    return words(found)


def shown(text):
    """The severity and the text of each finding in a terminal, by name and in order."""
    blocks = re.findall(r"^(ERROR|WARNING|NOTE)  +(.*(?:\n +.*)*)", text, re.MULTILINE)
    return {re.search(r" \[([a-z-]+)\]", block)[1]: (severity.lower(), words(block)) for severity, block in blocks}


def _name(name, declared):
    (full,) = {name, f"llm_inference.{name}"} & declared.keys()
    return full


def _value(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": [_value(each) for each in value]}}
    kind = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}[type(value)]
    return {kind: str(value) if kind == "intValue" else value}


def _attributes(attributes):
    return [{"key": _name(key, registry.ATTRIBUTES), "value": _value(value)} for key, value in attributes.items()]


def _time(seconds):
    return str(_EPOCH * 10**9 + round(seconds * 1e9))


def span(name, start, end, attributes=None, parent=None):
    return {
        "name": _name(name, registry.SPANS),
        "traceId": parent["traceId"] if parent else f"{next(_ids):032x}",
        "spanId": f"{next(_ids):016x}",
        "parentSpanId": parent["spanId"] if parent else "",
        "startTimeUnixNano": _time(start),
        "endTimeUnixNano": _time(end),
        "attributes": _attributes(ENGINE | (attributes or {})),
    }


def point(name, value, attributes=None, time=1, count=0, delta=False):
    declared = registry.METRICS[_name(name, registry.METRICS)]
    kind = declared.kind if declared.kind in ("gauge", "histogram") else "sum"
    figures = {"sum": value, "count": str(count)} if kind == "histogram" else {"asDouble": value}
    times = {"startTimeUnixNano": _time(time - 1 if delta else 0), "timeUnixNano": _time(time)}
    one = {"attributes": _attributes(ENGINE | (attributes or {})), **times, **figures}
    return {"name": declared.name, kind: {"aggregationTemporality": 1 if delta else 2, "dataPoints": [one]}}


def write(folder, *items):
    """Each span or point is an export of its own."""
    path = folder / "made-up.jsonl"
    with open(path, "w") as file:
        for item in items:
            kind = "Spans" if "spanId" in item else "Metrics"
            scoped = {"scope": {"name": registry.SCOPE}, kind.lower(): [item]}
            print(json.dumps({f"resource{kind}": [{f"scope{kind}": [scoped]}]}), file=file)
    return path


def request(id, start, end, blocks, attributes=None):
    held = {
        "request.id": id,
        "request.device_blocks.peak": blocks,
        "request.block_seconds": float(blocks * (end - start)),
        "request.timeline.seconds": [0.0],
        "request.timeline.device_blocks": [blocks],
    }
    return span("request", start, end, held | (attributes or {}))
