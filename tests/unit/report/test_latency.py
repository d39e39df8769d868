"""Percentiles, objectives and comparisons, on requests whose latencies are known."""

import json
import statistics
from itertools import pairwise
from random import Random

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from unit.report.reporting import RECORDING, data, point, report, span, write


def served(at, first, rest, **more):
    known = {"request.id": f"r{at}", "request.time_to_first_token": first, "gen_ai.usage.output_tokens": 11}
    known |= {"request.time.prefill": first, "request.time.decode": rest}
    return span("request", at, at + first + rest, known | more)


def run(folder, seed, slower=1.0, count=200, step=0.02, batch=8, settings=()):
    folder.mkdir()
    draw = Random(seed)
    requests = [served(at, draw.lognormvariate(-2, 0.5), draw.lognormvariate(0, 0.3) * slower) for at in range(count)]
    steps = [
        span("step", at, at + step * size / 8 * draw.uniform(0.95, 1.05), {"step.kept": "sample", "batch.tokens": size})
        for at in range(60)
        for size in [batch if at % 4 else 8]
    ]
    return write(folder, span("startup", -30, 0, {"engine.settings": [*settings, "seed=0"]}), *requests, *steps)


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)


def test_percentiles_are_those_of_the_requests_that_succeeded(tmp_path):
    firsts = [Random(at).uniform(0.01, 2) for at in range(300)]
    others = [
        served(1, 50.0, 1.0, **{"error.type": "500"}),
        served(2, 50.0, 1.0, **{"gen_ai.response.finish_reasons": ["abort"]}),
    ]
    found = data(write(tmp_path, *(served(at, first, 1.0) for at, first in enumerate(firsts)), *others))
    expected = statistics.quantiles(firsts, n=100, method="inclusive")
    ttft = found["latency"]["time_to_first_token"]
    assert [ttft["p50"], ttft["p95"], ttft["p99"], ttft["count"]] == pytest.approx(
        [expected[49], expected[94], expected[98], 300]
    )
    assert found["latency"]["time_per_output_token"]["p50"] == pytest.approx(0.1)
    assert "(aborted)" in report(tmp_path / "made-up.jsonl").stdout


def test_where_requests_were_not_traced_the_histogram_speaks_and_is_marked(tmp_path):
    counted = point("gen_ai.server.request.duration", 150.0, count=100)
    counted["histogram"]["dataPoints"][0] |= {"explicitBounds": [1, 2], "bucketCounts": [0, 100, 0]}
    path = write(tmp_path, served(0, 9.0, 1.0), counted)
    assert data(path)["latency"]["duration"] == {
        "p50": 1.5,
        "p95": 1.95,
        "p99": 1.99,
        "mean": 1.5,
        "count": 100,
        "source": "histogram",
    }
    assert "~1.50 s" in report(path).stdout


def test_objectives_give_goodput_and_a_gate(tmp_path):
    path = write(tmp_path, *(served(at, 0.9 if at < 10 else 0.1, 0.9) for at in range(100)))
    found = data("--slo", "ttft.p95=500ms, tpot.p50=0.1s", path)
    assert [each["met"] for each in found["objectives"]] == [False, True]
    assert found["goodput"] == {"share": 0.9, "max_share": 0.9, "requests_per_second": pytest.approx(0.9)}
    gates = {
        "ttft.p95=500ms": 1,
        "ttft.p85=500ms": 0,
        "itl.p99=1s": 1,
        "ttft.p95=500": 2,
        "ttft.p101=1s": 2,
        "speed.p5=1s": 2,
    }
    assert {each: report("--json", "--fail-on", "slo", "--slo", each, path).exit_code for each in gates} == gates
    assert report("--fail-on", "slo", path).exit_code == 2


def test_requests_that_timed_out_in_the_queue_count_against_an_objective_and_a_comparison(tmp_path):
    before, quick = run(tmp_path / "a", 1), [served(at, 0.1, 1.0) for at in range(80)]
    gone = {"gen_ai.response.finish_reasons": ["abort"], "request.time.queue.kv_blocks": 2.0}
    after = write(tmp_path, *quick, *(span("request", at, at + 2, gone) for at in range(20)))
    found = data("--slo", "ttft.p99=3s,ttft.p75=3s", after)
    assert ([each["met"] for each in found["objectives"]], found["healthy"]) == ([False, True], False)
    assert "abandoned_requests" in json.loads(compare("--json", before, after).stdout)["regressions"]


ABORTED = {"gen_ai.response.finish_reasons": ["abort"], "request.time.decode": 2.0}


@pytest.mark.parametrize(
    ("ending", "met"),
    [
        (ABORTED, [True, False]),
        (ABORTED | {"gen_ai.request.stream": False}, [False, False]),
        ({"error.type": "400"}, [True, True]),
        ({"error.type": "429"}, [False, False]),
        ({"error.type": "500"}, [False, False]),
    ],
)
def test_which_endings_count_against_an_objective(tmp_path, ending, met):
    quick = [served(at, 0.1, 1.0) for at in range(80)]
    path = write(tmp_path, *quick, *(span("request", at, at + 2, ending) for at in range(20)))
    assert [each["met"] for each in data("--slo", "duration.p95=3s,duration.p95=1.5s", path)["objectives"]] == met


def test_bad_requests_do_not_hide_the_failures_among_the_rest(tmp_path):
    ended = [span("request", 0, 1, {"error.type": status}) for status in ["500"] * 2 + ["401"] * 90]
    path = write(tmp_path, *(served(at, 0.1, 1.0) for at in range(8)), *ended)
    assert [each["met"] for each in data("--slo", "ttft.p95=1s,ttft.p75=1s", path)["objectives"]] == [False, True]


def test_runs_that_differ_by_chance_are_no_regression(tmp_path):
    runs = [run(tmp_path / str(seed), seed, count=120) for seed in range(8)]
    assert [compare("--fail-on-regression", a, b).exit_code for a, b in pairwise(runs)] == [0] * 7


def test_a_regression_names_its_figure_its_part_and_the_setting_that_differs(tmp_path):
    before = run(tmp_path / "a", 1, settings=["max_num_seqs=256"])
    after = run(tmp_path / "b", 2, slower=1.4, step=0.028, settings=["max_num_seqs=8"])
    found = json.loads(compare("--json", before, after).stdout)
    assert {"duration.p50", "time_per_output_token.p50", "decode_step"} <= set(found["regressions"])
    assert not [each for each in found["regressions"] if each.startswith("time_to_first_token")]
    assert (next(iter(found["parts"])), found["settings"]) == ("decode", {"max_num_seqs": {"a": "256", "b": "8"}})
    flagged = [compare("--fail-on-regression", *pair).exit_code for pair in ((before, after), (after, before))]
    assert (flagged, compare(before, after).exit_code) == ([1, 0], 0)


def test_a_few_requests_show_only_a_change_that_no_chance_explains(tmp_path):
    before = run(tmp_path / "a", 1, count=4)
    for seed, slower, code in (2, 1.3, 0), (3, 20, 1):
        assert compare("--fail-on-regression", before, run(tmp_path / str(seed), seed, slower, 4)).exit_code == code


def test_a_larger_batch_is_not_a_slower_step(tmp_path):
    found = json.loads(compare("--json", run(tmp_path / "a", 1), run(tmp_path / "b", 2, batch=32)).stdout)
    assert found["figures"]["decode_step"]["verdict"] == "same"


def test_a_report_of_two_runs_says_that_it_has_merged_them(tmp_path):
    assert ["2 runs are merged" in each for each in data(RECORDING, run(tmp_path / "a", 1))["warnings"]] == [True]
    assert data(*RECORDING.glob("*.jsonl"))["warnings"] == []
