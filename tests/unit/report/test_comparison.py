"""Comparisons of runs of an engine whose requests queue, so that their latencies are not independent."""

import json
import re
from itertools import combinations, pairwise
from random import Random

import pytest

from otel_llm_inference.report.analysis import comparison, noise
from otel_llm_inference.report.load import reading
from unit.report.reporting import section, span, words, write
from unit.report.test_latency import compare


def queued(load, repeat, count=200, slots=4, pace=1.0):
    """Each request's arrival, prompt, TTFT and time in decoding. A repeat has its own noise, drift and one pause."""
    draw, chance, free, now = Random(load), Random(f"repeat {repeat}"), [0.0] * slots, 0.0
    pace, paused = pace * chance.gauss(1, 0.003), chance.randrange(count)
    for at in range(count):
        now += draw.expovariate(12 if at % 100 in range(40, 60) else 3)
        prompt, seconds = draw.randint(100, 900), draw.lognormvariate(-0.2, 0.5) * pace * chance.gauss(1, 0.02)
        first = max(now, min(free)) + prompt / 5000 * pace + 0.1 * (at == paused)
        free[free.index(min(free))] = first + seconds
        yield now, prompt, first - now, seconds


def recorded(folder, requests, longer=lambda first: first):
    folder.mkdir()
    spans = []
    for at, (now, prompt, first, rest) in enumerate(requests):
        known = {"request.id": f"r{at}", "request.time_to_first_token": longer(first)}
        known |= {"gen_ai.usage.input_tokens": prompt, "gen_ai.usage.output_tokens": 11}
        spans.append(span("request", now, now + longer(first) + rest, known))
    return write(folder, *spans)


def verdicts(*paths):
    return {name: it["verdict"] for name, it in json.loads(compare("--json", *paths).stdout)["figures"].items()}


@pytest.mark.parametrize("slots", [3, 4, 8])
def test_a_load_that_is_repeated_twenty_times_raises_no_regression(tmp_path, slots):
    runs = [reading.read([recorded(tmp_path / str(at), queued(slots, at, slots=slots))]) for at in range(20)]
    pairs = [*pairwise(runs), *((runs[0], each) for each in runs[2:])]
    assert [row.name for pair in pairs for row in comparison.compare(*pair).regressions] == []


@pytest.mark.parametrize("count", [5, 30, 200])
@pytest.mark.parametrize("load", range(3))
def test_a_rise_of_a_half_is_always_a_regression(tmp_path, load, count):
    before = recorded(tmp_path / "a", queued(load, 0, count))
    after = recorded(tmp_path / "b", queued(load, 0, count), lambda first: 1.5 * first)
    for pair, verdict in ((before, after), "worse"), ((after, before), "better"):
        found = verdicts(*pair)
        assert [found["time_to_first_token.p50"], found["time_to_first_token.p95"]] == [verdict] * 2


def test_a_p99_with_few_requests_beyond_it_is_not_called_noise_when_the_p95_rose_too(tmp_path):
    before, after = recorded(tmp_path / "a", queued(1, 0)), recorded(tmp_path / "b", queued(1, 1), lambda it: 3 * it)
    assert verdicts(before, after)["time_to_first_token.p99"] == "worse"


def test_a_queue_that_grows_with_fewer_slots_fails_the_gate(tmp_path):
    before, after = (recorded(tmp_path / str(slots), queued(1, slots, slots=slots)) for slots in (5, 4))
    result = compare("--json", "--fail-on-regression", before, after)
    found = json.loads(result.stdout)
    assert {"time_to_first_token.p50", "time_to_first_token.p95"} <= set(found["regressions"])
    assert (result.exit_code, found["cautions"]) == (1, [])


def test_a_gain_is_said_before_the_table(tmp_path):
    few, more = (recorded(tmp_path / str(slots), queued(1, slots, slots=slots)) for slots in (3, 8))
    assert "B is better than A in TTFT p50" in compare(few, more).stdout.partition("\nA ")[0]
    assert "B is better" not in compare(more, few).stdout


def throughputs(a, b):
    return {row.verdict for row in comparison.compare(a, b).rows if row.name == "requests_per_second"}


def test_a_sixth_more_throughput_under_a_repeated_load_is_no_noise(tmp_path):
    for load in range(5):
        before, again, faster = (
            reading.read([recorded(tmp_path / f"{load}-{at}", queued(load, at, 140, 2, pace))])
            for at, pace in enumerate([1, 1, 1 / 1.17])
        )
        assert [throughputs(before, again), throughputs(before, faster), throughputs(faster, before)] == [
            *({"same"}, {"better"}, {"worse"})
        ]


def test_other_arrivals_at_an_idle_engine_change_no_throughput_and_compare_says_what_would_tell(tmp_path):
    paths = [recorded(tmp_path / str(load), queued(load, load, 140, 64)) for load in range(8)]
    runs = [reading.read([each]) for each in paths]
    found = {(a, b): throughputs(runs[a], runs[b]) for a, b in combinations(range(8), 2)}
    assert set().union(*found.values()) == {"same", "unclear"}
    a, b = next(pair for pair in found if found[pair] == {"unclear"})
    ratio = runs[b].traffic.throughput.requests_per_second / runs[a].traffic.throughput.requests_per_second
    needed = int(
        re.search(r"seeded load .* at least ([\d,]+)", words(compare(paths[a], paths[b]).stdout))[1].replace(",", "")
    )
    assert (
        noise.of_rates(1, ratio, needed, None, False) != "unclear" == noise.of_rates(1, ratio, needed - 11, None, False)
    )


def test_the_bursts_of_a_repeated_load_do_not_hide_a_smaller_rise(tmp_path):
    before, after = recorded(tmp_path / "a", queued(1, 0)), recorded(tmp_path / "b", queued(1, 1), lambda it: 1.4 * it)
    assert verdicts(before, after)["time_to_first_token.p50"] == "worse"


def test_a_regression_under_other_requests_comes_with_a_caution(tmp_path):
    before, after = recorded(tmp_path / "a", queued(1, 0)), recorded(tmp_path / "b", queued(2, 0, pace=1.5))
    assert "different requests" in section(compare(before, after).stdout, "Caution")


@pytest.mark.parametrize(
    ("slow", "foot", "verdict"), [(11, 0.1, "unclear"), (11, 0.125, "unclear"), (11, 0.2, "worse"), (14, 0.1, "worse")]
)
def test_one_request_that_carries_a_percentile_across_a_gap_is_no_regression(tmp_path, slow, foot, verdict):
    """The foot is the values just below the gap, which a host's jitter moves."""
    before, after = (
        recorded(tmp_path / str(top), [(at, 100, ([1] * top + [low] * 5 + [0.1] * 200)[at], 1.0) for at in range(200)])
        for top, low in ((10, 0.1), (slow, foot))
    )
    assert verdicts(before, after)["time_to_first_token.p95"] == verdict


@pytest.fixture
def traded(tmp_path):
    """B answers sooner than A, and then decodes more slowly."""
    return [
        recorded(tmp_path / name, [(at, 100, first, rest) for at in range(40)])
        for name, first, rest in (("a", 2.0, 0.2), ("b", 0.2, 0.3))
    ]


def test_objectives_are_shown_for_both_runs_and_only_the_second_can_fail_them(traded):
    wanted = "--slo", "ttft.p95=600ms,tpot.p95=35ms"
    result = compare("--json", *wanted, *traded)
    found = json.loads(result.stdout)
    assert found["objectives"][0] == {
        "objective": "ttft.p95=600ms",
        "limit": 0.6,
        "a": {"measured": 2.0, "met": False},
        "b": {"measured": 0.2, "met": True},
    }
    assert (result.exit_code, found["goodput"]["a"]["share"], found["goodput"]["b"]["share"]) == (0, 0, 1)
    assert "ttft.p95=600ms: missed (2.00 s) -> met (200 ms)" in section(compare(*wanted, *traded).stdout, "Objectives")
    back = compare(*wanted, *reversed(traded))
    assert (back.exit_code, back.stderr) == (1, "Failed on: ttft.p95=600ms\n")
    assert compare("--fail-on-regression", *wanted, *traded).exit_code == 1


def test_an_objective_that_cannot_be_read_or_measured_does_not_pass(traded):
    assert [compare("--slo", each, *traded).exit_code for each in ("ttft=1s", "itl.p95=1s")] == [2, 1]


def test_objectives_do_not_pass_on_a_second_run_that_lost_data(tmp_path, traded):
    (cut := tmp_path / "cut.jsonl").write_text(traded[1].read_text().replace("}]}\n", "\n", 1))
    cases = (traded[1], cut), (cut, traded[1]), ("--allow-incomplete", traded[1], cut)
    assert [compare("--slo", "ttft.p95=1s", *each).exit_code for each in cases] == [1, 0, 0]
