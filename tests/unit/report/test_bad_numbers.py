"""No number in any input format, however wrong, gives a traceback, invalid JSON or a silent pass."""

import copy
import json
import math
from random import Random

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from unit.report.replaying import Run, Setup
from unit.report.reporting import SAMPLES, data, point, span, write
from unit.report.test_same_verdicts import troubled

BAD = [
    math.nan,
    math.inf,
    -math.inf,
    1e308,
    10**400,
    2**63 - 1,
    -1,
    -(2**63),
    0,
    5e-324,
    "NaN",
    "x",
    None,
    True,
    [],
    {},
]
ROUNDS = 8


def recording():
    files = sorted((SAMPLES / "recording-with-parts").glob("*.jsonl"))
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [each for each in lines if "resourceSpans" in each] + [e for e in lines if "resourceMetrics" in e][-3:]


def batches():
    return [batch for line in recording() for batch in line.get("resourceSpans", ())]


def plain(value):
    [(kind, inner)] = value.items()
    if kind == "arrayValue":
        return json.dumps([plain(each) for each in inner.get("values", ())])
    return int(inner) if kind == "intValue" else inner


def jaeger():
    spans = [
        {
            "traceID": it["traceId"],
            "spanID": it["spanId"],
            "operationName": it["name"],
            "references": [{"refType": "CHILD_OF", "spanID": it["parentSpanId"]}] if "parentSpanId" in it else [],
            "startTime": int(it["startTimeUnixNano"]) // 1000,
            "duration": (int(it["endTimeUnixNano"]) - int(it["startTimeUnixNano"])) // 1000,
            "tags": [
                {"key": "otel.scope.name", "value": scope["scope"]["name"]},
                *({"key": each["key"], "value": plain(each["value"])} for each in it.get("attributes", ())),
            ],
            "processID": "p1",
        }
        for batch in batches()
        for scope in batch["scopeSpans"]
        for it in scope["spans"]
    ]
    return [{"data": [{"spans": spans, "processes": {"p1": {"serviceName": "engine"}}}]}]


def sampled_deltas(folder):
    run = Run(Setup("delta", "5% and slow", clock_step=30))
    run.record(troubled, folder / "whole.jsonl")
    return run.lines


def places(node, kind=()):
    """Each number's container and key, with the names that say what kind of number it is."""
    if isinstance(node, dict):
        kind += tuple(node[key] for key in ("name", "operationName", "key") if key in node)
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            yield from places(value, kind)
        elif type(value) in (int, float) or (isinstance(value, str) and value.isdecimal()):
            yield (*kind, key if isinstance(key, str) else ""), node, key


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def try_every_command(documents, folder):
    path = folder / "bad.jsonl"
    path.write_text("".join(f"{json.dumps(each)}\n" for each in documents))
    files = "--html", folder / "page.html", "--perfetto", folder / "perfetto.json"
    for arguments in (
        ["report", "--slo", "ttft.p50=1s,itl.p99=1s,tpot.p100=1s", *files, path],
        ["report", "--json", "--slo", "duration.p50=1s", path],
        ["explain", "--slowest", 3, path],
        ["compare", "--json", path, path],
    ):
        result = CliRunner().invoke(main, [*map(str, arguments)])
        assert result.exit_code in (0, 2), result.stderr or result.exception
        assert "Traceback" not in result.stderr, result.stderr
        if "--json" in arguments and not result.exit_code:
            json.loads(result.stdout, parse_constant=refuse)


@pytest.mark.parametrize(
    "make",
    [lambda _: recording(), lambda _: [{"batches": batches()}], lambda _: jaeger(), sampled_deltas],
    ids=["otlp", "tempo", "jaeger", "deltas"],
)
def test_wrong_numbers_give_no_traceback(tmp_path, make):
    whole, draw = make(tmp_path), Random(0)
    for _ in range(ROUNDS):
        found = list(places(documents := copy.deepcopy(whole)))
        kinds = draw.sample(sorted({kind for kind, *_ in found}), 8)
        chosen = {kind: draw.choice(BAD) for kind in kinds}
        for kind, node, key in found:
            if kind in chosen and draw.random() < 0.7:
                node[key] = chosen[kind]
        try_every_command(documents, tmp_path)


@pytest.mark.parametrize("field", ["startTime", "duration"])
@pytest.mark.parametrize("value", [math.inf, math.nan, 1e308, -1e18, "soon"])
def test_a_jaeger_file_with_an_impossible_time_is_refused_by_name(tmp_path, field, value):
    [document] = jaeger()
    document["data"][0]["spans"][0][field] = value
    (path := tmp_path / "jaeger.json").write_text(json.dumps(document))
    result = CliRunner().invoke(main, ["report", str(path)])
    assert (result.exit_code, "jaeger.json, line 1" in result.stderr, "Traceback" in result.stderr) == (2, True, False)


@pytest.mark.parametrize(
    "item",
    [
        span("request", 0, 1, {"request.time_to_first_token": math.inf}),
        span("request", 0, 1, {"request.time_to_first_token": -1.0}),
        span("request", 0, 1, {"request.time_to_first_token": "slow"}),
        span("request", 1, 0),
        point("preemptions", math.nan),
        point("preemptions", -3.0),
    ],
)
def test_a_number_that_is_left_out_makes_the_report_incomplete(tmp_path, item):
    [finding] = data(write(tmp_path, span("request", 0, 1), item))["findings"]
    assert (finding["name"], finding["count"]) == ("incomplete-data", 1)
