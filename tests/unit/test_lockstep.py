"""Data-parallel ranks that step together, in virtual time. Expected values are the simulated devices' own."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
from msgspec import structs

from otel_llm_inference.journal import events
from support.simulated_gpu import Job, chat
from support.simulated_ranks import SimulatedRanks, telemetry_of

pytestmark = pytest.mark.slow
ALL = range(8)


def load(ranks, rate, seconds):
    return [[replace(job, id=f"{job.id}@{at}") for job in chat(rate, seconds, seed=at)] for at in range(ranks)]


@cache
def healthy(ranks=8, rate=0.8, seconds=40, tells_decodes=True):
    return SimulatedRanks(tells_decodes=tells_decodes).run(load(ranks, rate, seconds))


@cache
def seen_from(run, ranks):
    return telemetry_of([record for record in run.records if record.pid - 100 in ranks])


def requests_of(telemetry):
    return {span["request.id"]: span for span in telemetry.spans("request")}


def delays(span):
    columns = (span.get(f"request.delayed_by.{each}", ()) for each in ("ids", "ranks", "seconds"))
    return [*zip(*columns, strict=False)]


def lost_share(telemetry):
    return telemetry.total("slowdown.lost_time") / sum(point.value for point in telemetry.points("step.duration"))


@pytest.mark.parametrize(
    ("scene", "here"),
    [
        pytest.param({}, ALL, id="eight ranks"),
        pytest.param({}, range(2), id="six on other hosts"),
        pytest.param({"tells_decodes": False}, range(2), id="six on other hosts, older runner"),
        pytest.param({"rate": 0.1, "seconds": 40}, ALL, id="mostly idle"),
        pytest.param({"rate": 0.1, "seconds": 90}, range(2), id="mostly idle, six on other hosts"),
        pytest.param({"ranks": 2, "rate": 1.5}, range(2), id="two ranks"),
    ],
)
def test_healthy_ranks_are_healthy_and_their_prefills_are_interference(scene, here):
    run = healthy(**scene)
    requests = requests_of(telemetry := seen_from(run, here))
    assert lost_share(telemetry) < 0.001
    found = sum(span.get("request.time.interference", 0) for span in requests.values())
    assert found == pytest.approx(sum(run.true_interference[id] for id in requests) / 1e9, rel=0.1)


def test_the_request_that_cost_most_is_named_with_its_rank():
    run, worst = healthy(), {}
    for (victim, culprit, rank), nanoseconds in run.true_blame.most_common():
        worst.setdefault(victim, (culprit, -1 if victim.endswith(f"@{rank}") else rank, nanoseconds / 1e9))
    requests, verdicts = requests_of(seen_from(run, ALL)), Counter()
    for victim, (culprit, rank, seconds) in worst.items():
        if seconds > 0.3 and rank >= 0:
            verdicts[(culprit, rank, pytest.approx(seconds, rel=0.15)) in delays(requests[victim])] += 1
    assert verdicts[True] > 100
    assert verdicts[False] <= 0.05 * verdicts.total()


def beside_a_long_prompt(*more):
    """Both ranks have learnt their pace by the time that `long` arrives."""
    first, second = ([Job(f"w{at}@{rank}", at, 300 * (1 + at), 20) for at in range(12)] for rank in range(2))
    return SimulatedRanks().run([[*first, *more], [*second, Job("long", 15, 8000, 5)]])


@pytest.mark.parametrize(
    ("here", "id", "who"),
    [((0, 1), "long", "long on data-parallel rank 1"), ((0,), "", "A request on data-parallel rank 1")],
)
class TestBesideALongPrompt:
    def test_a_decoding_request_is_told_who_it_waited_for(self, here, id, who):
        run = beside_a_long_prompt(Job("chat", 14, 20, 100))
        victim, truth = requests_of(seen_from(run, here))["chat"], run.true_interference["chat"] / 1e9
        assert delays(victim) == [(id, 1, pytest.approx(truth, rel=0.1))]
        assert f"{who} was in prefill" in victim["request.explanation"]

    def test_a_request_that_reaches_an_idle_rank_waits_for_the_pass_under_way(self, here, id, who):
        telemetry = seen_from(beside_a_long_prompt(Job("late", 15.01, 20, 5)), here)
        victim = requests_of(telemetry)["late"]
        assert not telemetry.spans("slowdown")
        assert victim["request.time.prefill"] < 0.05
        assert delays(victim) == [(id, 1, pytest.approx(victim.seconds - 6 * 0.023, rel=0.15))]


def in_seconds(first, last, rank, value, otherwise):
    return lambda at, seconds: value if at == rank and first <= seconds < last else otherwise


@pytest.mark.parametrize("here", [ALL, range(2)], ids=["on this host", "on another"])
def test_one_slow_device_slows_every_rank(here):
    run = SimulatedRanks(slow_device=in_seconds(20, 24, 5, 2, 1)).run(load(8, 0.8, 30))
    telemetry = seen_from(run, here)
    for rank in here:
        found = telemetry.spans("slowdown", {"engine.data_parallel_rank": rank or None})
        assert {span["slowdown.cause"] for span in found} == {"device"}
        lost, (in_decodes, in_prefills) = (
            sum(span["slowdown.lost_seconds"] for span in found),
            (run.true_loss[rank, has_prefill] / 1e9 for has_prefill in (False, True)),
        )
        # What is lost in a prefill on another host is left to that host's reporter.
        assert 0.8 * (in_decodes + in_prefills * (here == ALL)) < lost < 1.2 * (in_decodes + in_prefills)


def test_ranks_that_wait_for_one_slow_host_name_it():
    run = SimulatedRanks(slow_host_ms=in_seconds(20, 24, 5, 100, 0)).run(load(8, 0.8, 30))
    found = {}
    for span in seen_from(run, ALL).spans("slowdown"):
        cause = span["slowdown.cause"], span.get("slowdown.awaited_rank")
        found.setdefault(span.get("engine.data_parallel_rank", 0), set()).add(cause)
    assert found == {rank: {("host", None) if rank == 5 else ("other_rank", 5)} for rank in ALL}


def test_dense_ranks_are_independent():
    """Their workers record no collective, so a step that is as slow as another rank's prefill is a slowdown."""
    records = [
        structs.replace(record, events=[each for each in record.events if not isinstance(each, events.RanksSynced)])
        for record in beside_a_long_prompt(Job("chat", 14, 20, 100)).records
    ]
    victim = requests_of(telemetry_of(records))["chat"]
    assert (victim.get("request.time.interference"), victim.get("request.delayed_by.ids")) == (None, None)
    assert victim["request.time.slowdown"] > 0.3
