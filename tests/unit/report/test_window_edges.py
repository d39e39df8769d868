"""A replay of a window, which lacks the requests that ended before it and those that were still open at its end."""

from dataclasses import replace
from functools import cache

import msgspec
import pytest

from otel_llm_inference.report.analysis.tuning.predictor import SEARCHED_REQUESTS, Predictor
from otel_llm_inference.report.load import history, lead_in, reading, window
from otel_llm_inference.report.model import jobs, replayable, window_edges
from otel_llm_inference.report.model.replayable import NotReplayable
from otel_llm_inference.report.model.telemetry import OpenRequests
from otel_llm_inference.schema import attr, metric
from unit.report.reporting import SAMPLES
from unit.store.keeping import LABELS, Keeper


@cache
def whole(name):
    return replayable.of(reading.read([SAMPLES / "tuning" / name]))


def cut(name, begins, ends, size=SEARCHED_REQUESTS):
    """A real vLLM's requests that ended between these shares of its run."""
    source = whole(name)
    first, last = source.requests[0].start, max(each.end for each in source.requests)
    since, until = (round(first + share * (last - first)) for share in (begins, ends))
    requests = [replace(each) for each in source.requests if since < each.end <= until]
    launch = requests[0].engine[0]
    running = sum(each.admitted_at <= until < each.end for each in source.requests)
    window_edges.mark(requests, {launch: since}, {launch: OpenRequests(running, 0, 0)})
    scenario = msgspec.structs.replace(source.scenario, jobs=jobs.of(requests, [0] * len(requests)))
    return Predictor(replace(source, scenario=scenario, requests=requests), size)


@pytest.mark.parametrize(
    ("name", "begins", "ends"),
    [("overloaded", 0.15, 1), ("long-prompts", 0.3, 0.7), ("short-of-slots", 0.3, 0.7), ("healthy", 0.3, 0.7)],
)
def test_an_unchanged_replay_of_a_window_is_what_happened(name, begins, ends):
    for each in cut(name, begins, ends).checks:
        assert each.replayed == pytest.approx(each.recorded, rel=0.15, abs=0.02), each


def test_the_arrival_rate_is_that_of_the_stretch_which_has_all_its_requests():
    predictor = cut("short-of-slots", 0.3, 0.7)
    first, last = predictor.requests[0].start, predictor.requests[-1].start
    arrived = sum(first < each.start <= last for each in whole("short-of-slots").requests)
    assert predictor.arrival_rate == pytest.approx(arrived * 1e9 / (last - first), rel=0.05)


def test_a_queue_that_a_window_begins_with_is_a_caution():
    assert any("The window begins with" in each for each in cut("overloaded", 0.15, 1).cautions({}, 1, 1))
    assert not any("window" in each for each in cut("healthy", 0.3, 0.7).cautions({}, 1, 1))


def test_a_window_that_is_all_edges_is_refused_as_too_short():
    with pytest.raises(NotReplayable, match="The window is too short"):
        cut("overloaded", 0.6, 0.8)


@pytest.mark.parametrize(
    ("sizes", "most", "wanted"),
    [((0, 0, 0, 900, 900, 900), 9, ["r3", "r4", "r5"]), ((0, 0, 0, 900, 900, 900), 1, None), ((900,) * 6, 9, None)],
)
def test_a_window_is_read_again_from_before_its_queue(tmp_path, monkeypatch, sizes, most, wanted):
    monkeypatch.setenv("OTEL_LLM_INFERENCE_BLACKBOX_DIR", str(tmp_path))
    monkeypatch.setattr(lead_in, "MAX_REQUESTS", most)
    monkeypatch.setattr(window_edges, "QUEUE_NS", 0)  # these chunks take milliseconds
    keeper, times = Keeper(folder := tmp_path / "history"), []
    keeper.metrics.observe(lambda: [(metric.REQUEST_ACTIVE, (*LABELS, (attr.REQUEST_STATE, "waiting")), size)])
    for at, size in enumerate(sizes):  # noqa: B007
        keeper.serve(f"r{at}")
        times.append(keeper.write())
    keeper.end()
    asked = window.parse(None, times[4], times[5])
    for recorded in history.read(history.History().choose(asked, [])), reading.read([folder], asked):
        wider = recorded.read_with_lead_in()
        assert [each.id for each in recorded.requests] == ["r5"]
        assert (wider and [each.id for each in wider.requests]) == wanted


def test_a_search_of_part_of_a_window_keeps_the_whole_queue_that_it_began_with():
    predictor = cut("overloaded", 0.1, 1, size=30)
    assert len(predictor.requests) == 30
    assert all(each.has_passed for each in predictor.checks if each.kind.name == "ttft")


@pytest.mark.parametrize(("name", "begins", "ends"), [("overloaded", 0.1, 0.9), ("chats", 0.3, 0.7)])
def test_a_window_that_lacks_too_much_says_so(name, begins, ends):
    with pytest.raises(NotReplayable, match="The window lacks requests"):
        cut(name, begins, ends).verify()
