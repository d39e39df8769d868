"""One run gets the same verdicts under either temporality, any sampler, and a wall clock that steps."""

import json
from itertools import product

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.journal import events
from otel_llm_inference.schema import metric, span
from unit.report.replaying import EPOCH, SAMPLERS, Run, Setup
from unit.report.reporting import data, report, words

QUICK = [0.012] * 5
SETUPS = [Setup(*each) for each in product(("cumulative", "delta"), SAMPLERS)]
SETUPS += [Setup("delta", "5%", is_fine=True), Setup(sampler="always_off", is_fine=True)]
STEPPED = [Setup(*each, False, step) for each in (SETUPS[0][:2], ("delta", "5%")) for step in (3600, -30)]


def healthy(run):
    run.serve("first", 50, QUICK)
    run.step_clock()
    run.serve("second", 50, QUICK)


def troubled(run):
    """Of 100 requests, 2 fail, 6 are abandoned and 4 are aborted. Of the 88 that succeed, 8 queue for 6 s."""
    run.serve("quick", 40, QUICK, preempts=True)
    run.serve("failed", 2, [0.012], "error", error=("ValueError", "bad input"))
    run.step_clock()
    run.serve("slow", 40, [0.012] + [0.12] * 4)
    run.serve("abandoned", 6, [], "abort", queued=2)
    run.serve("stopped", 4, [0.012] * 2, "abort")
    run.serve("queued", 8, QUICK, queued=6)


def half_failed(run):
    run.serve("served", 50, QUICK)
    run.serve("failed", 50, QUICK, "error")


# The 8 that were not served count as slowest, and before them come the 8 that queued.
OBJECTIVES = {
    "ttft.p80=100ms": True,
    "ttft.p90=100ms": False,
    "ttft.p90=10s": True,
    "ttft.p95=10s": False,
    "itl.p40=50ms": True,
    "itl.p80=50ms": False,
    "tpot.p40=50ms": True,
    "tpot.p80=50ms": False,
    "duration.p80=1s": True,
    "duration.p90=1s": False,
}
FINDINGS = {
    "failed-request": ("error", 2),
    "abandoned-request": ("warning", 6),
    "failed-step": ("warning", 1),
    "preemption": ("warning", 1),
    "queueing": ("note", 8),
    "slow-step": ("note", 1),
    "slo": ("warning", 5),
}


def recorded(folder, script, setup):
    return Run(setup).record(script, folder / f"{script.__name__}.jsonl")


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", "--json", "--fail-on-regression", *map(str, arguments)])


def gate(path, *arguments):
    return report("--json", "--fail-on", *arguments, path).exit_code


@pytest.mark.parametrize("setup", SETUPS + STEPPED, ids=lambda setup: "-".join(map(str, setup)))
def test_the_verdicts_do_not_depend_on_how_a_run_was_exported(tmp_path, setup):
    good, bad, failing = (recorded(tmp_path, script, setup) for script in (healthy, troubled, half_failed))
    found = data("--slo", ",".join(OBJECTIVES), bad)
    assert {each["objective"]: each["met"] for each in found["objectives"]} == OBJECTIVES
    assert {each["name"]: (each["severity"], each["count"]) for each in found["findings"]} == FINDINGS
    assert found["totals"] == {"requests": 100, "steps": 18, "preemptions": 1}
    seconds = 0.06 + 0.012 + 0.492 + 2 + 0.024 + 6.06
    assert found["throughput"] == pytest.approx(
        {
            "seconds": seconds,
            "requests_per_second": 88 / seconds,
            "output_tokens_per_second": (88 * 5 + 2 + 8) / seconds,
            "input_tokens_per_second": 940 / seconds,
        },
        rel=1e-4,
    )
    latency = found["latency"]
    assert [latency[each]["count"] for each in ("time_to_first_token", "duration")] == [88, 88]
    assert latency["duration"]["mean"] == pytest.approx((40 * 0.06 + 40 * 0.492 + 8 * 6.06) / 88)
    assert latency["inter_token_latency"]["p99"] == pytest.approx(0.12, rel=0.01)
    goodput = data("--slo", "ttft.p50=100ms", bad)["goodput"]
    assert goodput == pytest.approx({"share": 0.8, "max_share": 0.8, "requests_per_second": 80 / seconds}, rel=1e-4)

    assert [gate(each, "slo", "--slo", "ttft.p95=100ms") for each in (good, bad, failing)] == [0, 1, 1]
    assert [gate(each, "any") for each in (good, bad, failing)] == [0, 1, 1]
    assert [gate(bad, each) for each in ("abandoned-request", "queueing", "leak")] == [1, 1, 0]

    assert compare(good, good).exit_code == 0
    assert json.loads(compare(good, failing).stdout)["regressions"] == ["requests_per_second", "failed_requests"]
    worse = {"time_per_output_token.p95", "inter_token_latency.p95", "duration.p95", "abandoned_requests"}
    assert worse <= set(json.loads(compare(good, bad).stdout)["regressions"])


def left_at_the_server(run):
    """Some waited in middleware, and the others for a server that was stopped and then found them gone at once."""
    run.serve("served", 40, QUICK)
    for waited in [2_000_000_000, 1_000_000] * 20:
        run.feed(events.RequestRejected(None, None, run.now - waited, None, "chat", None))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_clients_that_left_before_the_engine_was_asked_fail_an_objective(tmp_path, sampler):
    found = data("--slo", "ttft.p99=2s", recorded(tmp_path, left_at_the_server, Setup(sampler=sampler)))
    assert (found["totals"]["requests"], found["goodput"]["share"]) == (80, 0.5)
    assert {each["name"]: each["count"] for each in found["findings"]} == {"abandoned-request": 40, "slo": 1}


def test_clients_that_left_at_the_server_are_not_blamed_on_the_engine(tmp_path):
    def left_late(run):
        run.serve("served", 10, QUICK)
        for _ in range(10):
            run.feed(events.RequestRejected(None, None, run.now - 6_000_000_000, None, "chat", None))

    found = {each["name"]: json.dumps(each) for each in data(recorded(tmp_path, left_late, Setup()))["findings"]}
    assert "middleware" in found["abandoned-request"]
    assert "before it was queued" in found["slow-server"]


def test_deltas_give_every_figure_that_cumulative_points_give(tmp_path):
    first, second = (data(recorded(tmp_path, troubled, Setup(each, "always_off"))) for each in ("cumulative", "delta"))
    for name, figures in first["latency"].items():
        assert second["latency"][name] == pytest.approx(figures)


def rewritten(path, change):
    lines = change([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    return path


def metrics_of(lines):
    resources = (each for line in lines for each in line.get("resourceMetrics", ()))
    return [each for resource in resources for scope in resource["scopeMetrics"] for each in scope["metrics"]]


def test_deltas_without_a_min_and_a_max_are_bounded_by_their_buckets(tmp_path):
    def as_the_first_release_sent_them(lines):
        series = [each for each in metrics_of(lines) if each["name"] == metric.INTER_TOKEN_LATENCY.name]
        for point in (point for each in series[1:] for point in each["histogram"]["dataPoints"]):
            point.pop("min", None), point.pop("max", None)
        return lines

    path = rewritten(recorded(tmp_path, troubled, Setup("delta")), as_the_first_release_sent_them)
    [result] = data("--slo", "itl.p80=50ms", path)["objectives"]
    assert (result["met"], result["low"], result["high"]) == (False, 0.1, 0.2)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_lost_delta_fails_every_gate(tmp_path, lost):
    def without_one(lines):
        lines.remove([each for each in lines if "resourceMetrics" in each][lost])
        return lines

    path = rewritten(recorded(tmp_path, troubled, Setup("delta", "always_off")), without_one)
    assert "the delta metrics have 1 gap" in words(report(path).stdout)
    assert [gate(path, "leak"), gate(path, "leak", "--allow-incomplete")] == [1, 0]
    assert [compare(path, path).exit_code, compare("--allow-incomplete", path, path).exit_code] == [1, 0]


def test_a_delta_that_arrived_and_was_sent_again_in_the_next_counts_once(tmp_path):
    def resent(run):
        run.serve("first", 50, QUICK)
        run._producer.take_back()
        run.serve("second", 50, QUICK)

    assert data(recorded(tmp_path, resent, Setup("delta", "always_off")))["totals"]["requests"] == 100


def test_what_buckets_cannot_decide_is_not_met_and_goodput_is_a_range(tmp_path):
    def spread(run):
        for at in range(4):
            run.serve(str(at), 25, [0.11 + at / 100] + [0.012 + at / 100] * 2)

    path = recorded(tmp_path, spread, Setup(sampler="always_off"))
    found = data("--slo", "ttft.p50=130ms", path)
    assert [(each["met"], each["low"], each["high"]) for each in found["objectives"]] == [(False, 0.11, 0.14)]
    shown = words(report("--slo", "ttft.p50=130ms", path).stdout)
    assert "between 110 ms and 140 ms" in shown
    assert "goodput at least 0" in shown
    assert "0.0% to 100.0% succeeded" in shown


def test_a_slowdown_that_hides_in_a_bucket_is_a_regression(tmp_path):
    def steps_of(seconds, name):
        def script(run):
            for at, first in enumerate([0.01, 1.0]):
                run.serve(f"edge{at}", 1, [first])
            run.serve("most", 200, [seconds])

        return Run(Setup(sampler="always_off")).record(script, tmp_path / name)

    assert "time_to_first_token.mean" in compare(steps_of(0.105, "a"), steps_of(0.145, "b")).stderr


def test_a_sample_with_the_first_releases_metrics_meets_no_objective(tmp_path):
    def without_outcomes(lines):
        for each in metrics_of(lines):
            each["name"] = each["name"].replace(metric.REQUEST_LATENCY.name, "other")
        return lines

    path = rewritten(recorded(tmp_path, troubled, Setup(sampler="5%")), without_outcomes)
    found = data("--slo", "ttft.p95=10s", path)
    assert not found["objectives"][0]["met"]
    assert found["goodput"]["share"] < 0.88 <= found["goodput"]["max_share"]
    assert "incomplete-data" in [each["name"] for each in found["findings"]]


def test_a_gate_fails_on_what_it_could_not_see(tmp_path):
    sampled = recorded(tmp_path, healthy, Setup(sampler="5%"))
    assert [gate(sampled, "large-holder"), gate(sampled, "large-holder", "--allow-incomplete")] == [1, 0]
    only_spans = rewritten(sampled, lambda lines: [each for each in lines if "resourceSpans" in each])
    assert gate(only_spans, "slo", "--slo", "ttft.p95=1s") == 1
    assert "100.0% of those traced" in words(report("--slo", "ttft.p95=1s", only_spans).stdout)
    idle = Run(Setup()).record(lambda run: None, tmp_path / "idle.jsonl")
    assert [gate(idle, "preemption"), gate(idle, "any"), compare(idle, idle).exit_code] == [1, 1, 2]


@pytest.mark.parametrize("step", [3600, -30])
def test_exported_times_follow_the_wall_clock_and_a_report_takes_its_step_out(tmp_path, step):
    steady = data(recorded(tmp_path, troubled, Setup()))
    run = Run(Setup(clock_step=step))
    assert data(run.record(troubled, tmp_path / "stepped.jsonl")) == steady
    wall = run.now + EPOCH + step * 10**9
    last_mark = [each for each in metrics_of(run.lines) if each["name"] == metric.END_MARK.name][-1]
    assert int(last_mark["gauge"]["dataPoints"][0]["timeUnixNano"]) == wall
    spans = [
        it for line in run.lines for each in line.get("resourceSpans", ()) for it in each["scopeSpans"][0]["spans"]
    ]
    last_request = [each for each in spans if each["name"] == span.REQUEST][-1]
    assert int(last_request["endTimeUnixNano"]) == pytest.approx(wall, abs=10**6, rel=0)
