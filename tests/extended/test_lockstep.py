"""Two real data-parallel ranks that step together. Expected values are what their devices did."""

import json
import statistics

import pytest

from otel_llm_inference.journal import events
from support import sglang_runs
from support.launching import PROGRAMS, Launch
from support.simulated_ranks import telemetry_of

pytestmark = pytest.mark.engine
STEP_SECONDS = 0.04
SLOW_PASSES, SLOW_MS = range(130, 146), 200


@pytest.fixture(
    scope="module", params=[{}, {"is_older": True, "is_async": False}], ids=["newer runner", "older runner"]
)
def run(request, tmp_path_factory):
    options = request.param | {"slow_passes": [1, SLOW_PASSES[0], SLOW_PASSES[-1], SLOW_MS]}
    command = ["python", PROGRAMS / "vllm_lockstep.py", json.dumps(options)]
    with Launch(tmp_path_factory.mktemp("lockstep"), command, "vllm") as launch:
        return launch.finish()


def records_of(run, without=None):
    """With the processes of one rank left out, these are what a reporter on the other rank's host would read."""
    found = []
    for journal in sglang_runs.journals_in(run.folder):
        synced = {it.engine for each in journal.records for it in each.events if isinstance(it, events.RanksSynced)}
        if not any(key.endswith(f".{without}") for key in synced):
            for record in journal.records:
                record.pid = journal.pid
            found += journal.records
    return sorted(found, key=lambda record: record.time)


def request(telemetry, id):
    return telemetry.span("request", {"gen_ai.response.id": id})


def added_to(run, id):
    """What the other rank's prefills added to the passes of a request on rank 0."""
    passes = run.truth(0)["passes"]
    usual = statistics.median(end - start for _, _, start, end in passes)
    ours = (each for each in passes if any(key.startswith(id) for key in each[0]))
    return [end - start - usual for _, tokens, start, end in ours if tokens[1] > 1]


def test_every_pass_is_recorded_with_each_ranks_own_tokens(run):
    recorded = [it for each in records_of(run) for it in each.events if isinstance(it, events.RanksSynced)]
    for rank, key in enumerate(sorted({each.engine for each in recorded})):
        passes = run.truth(rank)["passes"]
        ours = [(bool(each.number), [*each.tokens]) for each in recorded if each.engine == key]
        theirs = [(bool(batch), tokens) for batch, tokens, _, _ in passes]
        assert ours == theirs[: len(ours)]
        assert not any(is_step for is_step, _ in theirs[len(ours) :])  # dummy batches go on after the journal's copy


def test_another_ranks_prefill_is_interference_and_is_named(run):
    chat, added = request(run.telemetry, "chat"), added_to(run, "chat")
    assert chat["request.time.interference"] == pytest.approx(sum(added), rel=0.1)
    culprits = [request(run.telemetry, id)["request.id"] for id in ("long", "medium")]
    assert (chat["request.delayed_by.ids"][:2], chat["request.delayed_by.ranks"][:2]) == (culprits, [1, 1])
    assert f"{culprits[0]} on data-parallel rank 1 was in prefill" in chat["request.explanation"]


def test_a_rank_on_another_host_is_named_without_its_request(run):
    chat = request(telemetry_of(records_of(run, without=1)), "chat")
    assert chat["request.time.interference"] == pytest.approx(sum(added_to(run, "chat")), rel=0.1)
    assert (chat["request.delayed_by.ids"], chat["request.delayed_by.ranks"]) == ([""], [1])


def test_a_request_that_reaches_an_idle_rank_waits_for_the_other_ranks_prefill(run):
    behind, ahead = request(run.telemetry, "behind"), request(run.telemetry, "ahead")
    assert (behind["request.delayed_by.ids"], behind["request.delayed_by.ranks"]) == ([ahead["request.id"]], [0])
    assert behind["request.time.interference"] > behind.get("request.time.slowdown", 0)


def test_a_slow_rank_is_found_and_named_by_the_rank_that_waits_for_it(run):
    lost = len(SLOW_PASSES) * (SLOW_MS / 1000 - STEP_SECONDS)
    waiting, slow = (
        max(run.telemetry.spans("slowdown", {"engine.data_parallel_rank": rank}), key=lambda span: span.seconds)
        for rank in (None, 1)
    )
    assert min(waiting["slowdown.lost_seconds"], slow["slowdown.lost_seconds"]) > 0.8 * lost
    assert (waiting["slowdown.cause"], waiting["slowdown.awaited_rank"]) == ("other_rank", 1)
    assert slow["slowdown.cause"] in ("host", "cpu_contention")


def test_sglangs_attention_ranks(tmp_path):
    variables = sglang_runs.variables("lockstep") | {
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_NCCL_SO_PATH": "none",
    }
    with Launch(tmp_path, ["python", PROGRAMS / "sglang_lockstep.py"], "sglang", variables) as launch:
        chat = launch.finish().telemetry.span("request", {"request.id": "chat"})
    times = [each["seconds"] for each in sglang_runs.truth(tmp_path) if each["rank"] == 0]
    assert chat["request.time.interference"] == pytest.approx(max(times[1:]) - statistics.median(times), rel=0.1)
    assert (chat["request.delayed_by.ids"], chat["request.delayed_by.ranks"]) == (["long"], [1])
