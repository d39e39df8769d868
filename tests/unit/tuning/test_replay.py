"""The replay with no engine: cases that can be worked out by hand, and what holds for any load."""

from random import Random

import pytest
from msgspec.structs import replace

from otel_llm_inference.state.cost.curve import Curve
from otel_llm_inference.tuning import replay as module
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Job, Limits, Scenario
from otel_llm_inference.tuning.replay import MODELLED, replay
from support.replay_loads import COST, WITHOUT_CONTEXT, for_sglang, load

SECOND = 1e9
FLAT = Curve([1, 4096], [SECOND, SECOND], {}, {"rows": 64, "context": 1e6, "pairs": 1e9})
BY_TOKEN = Curve([1, 100], [SECOND, 100 * SECOND], {"is_eager": 1000 * SECOND}, {})


@pytest.fixture(params=MODELLED)
def engine(request):
    return request.param


def run(engine, jobs, cost=FLAT, **chosen):
    usual = {"slots": 8, "budget": 64, "blocks": 100, "block_size": 4, "is_async": False}
    return replay(Scenario(jobs, Limits(engine, **usual | chosen), cost))


def test_each_modelled_setting_is_a_limit(engine):
    assert set(MODELLED[engine].values()) <= set(Limits.__struct_fields__)


def test_no_jobs_take_no_steps(engine):
    replayed = run(engine, [])
    assert (replayed.steps, replayed.busy, replayed.end) == (0, 0, [])


def test_a_prompt_is_split_and_then_each_step_gives_a_token(engine):
    replayed = run(engine, [Job(10, 130, 5)])
    assert (replayed.first_token, replayed.end, replayed.steps, replayed.busy) == ([13], [17], 7, 7)
    assert ({gap for gap, _ in replayed.gaps}, sum(count for _, count in replayed.gaps)) == ({1}, 4)
    assert (replayed.most_running, replayed.most_blocks) == (1, 34)


def test_the_servers_time_is_added_and_can_change_the_order(engine):
    slow = Job(0, 4, 2, to_engine=0.5, to_first_token=0.125, to_end=0.25)
    replayed = run(engine, [slow, Job(0.25, 4, 2)], slots=1)
    assert (replayed.first_token, replayed.end) == ([3.375, 1.25], [4.5, 2.25])


@pytest.mark.parametrize(("is_async", "first_token"), [(False, 4), (True, 5)])
def test_an_arrival_misses_the_step_that_is_scheduled_ahead(engine, is_async, first_token):
    assert run(engine, [Job(0, 4, 20), Job(2.5, 4, 1)], is_async=is_async).first_token == [1, first_token]


@pytest.mark.parametrize(
    ("chosen", "reason", "seconds"),
    [({"slots": 1}, "batch_slots", 3), ({"budget": 40}, "token_budget", 1), ({"blocks": 15}, "kv_blocks", 3)],
)
def test_the_wait_is_put_down_to_the_limit_that_caused_it(engine, chosen, reason, seconds):
    waited = run(engine, [Job(0, 40, 3), Job(0, 40, 3)], **{"budget": 256} | chosen).waited
    assert {name: time for name, time in waited.items() if time} == {reason: seconds}


def test_a_job_that_only_adds_load_has_no_gaps(engine):
    replayed = run(engine, [Job(0, 4, 10), Job(0, 4, 30, is_measured=False)])
    assert sum(count for _, count in replayed.gaps) == 9


@pytest.mark.parametrize(("caches", "cached"), [(True, 8 + 28), (False, 0)])
def test_prefixes_are_found_from_before_the_first_job_and_in_earlier_outputs(engine, caches, cached):
    jobs = [Job(0, 20, 10, shared_tokens=10), Job(100, 40, 1, shares_with=0, shared_tokens=30)]
    replayed = run(engine, jobs, BY_TOKEN, caches_prefixes=caches)
    assert (replayed.cached_tokens, replayed.busy) == (cached, pytest.approx(20 + 9 + 40 - cached))


def test_a_step_is_padded_to_its_graph_and_a_larger_one_runs_eagerly(engine):
    assert run(engine, [Job(0, 5, 2)], BY_TOKEN, graphs=[2, 8]).busy == pytest.approx(8 + 2)
    assert run(engine, [Job(0, 9, 2)], BY_TOKEN, graphs=[2, 8]).busy == pytest.approx(1009 + 2)
    assert run(engine, [Job(0, 5, 2)], BY_TOKEN, graphs=[2, 8], prefill_graphs=[]).busy == pytest.approx(1005 + 2)


def test_work_beyond_what_the_cost_model_saw_is_counted_by_how_far(engine):
    cost = replace(FLAT, most={**FLAT.most, "rows": 1})
    assert run(engine, [Job(0, 4, 2), Job(0, 4, 2), Job(0, 4, 7)], cost).reach == {4: 2, 1: 5}


def test_accepted_drafts_save_steps():
    assert run("vllm", [Job(0, 4, 26, accepted_drafts=1.5)], draft_tokens=3).end == [11]


def test_the_lowest_priority_value_goes_first():
    jobs = [Job(0, 4, 1, priority) for priority in (2, 0, 1)]
    assert run("vllm", jobs, slots=1, has_priorities=True).end == [3, 1, 2]
    assert run("vllm", jobs, slots=1).end == [1, 2, 3]


@pytest.mark.parametrize(
    ("engine", "job", "chosen", "words"),
    [
        ("vllm", Job(0, 300, 102), {}, "402 tokens cannot run in a KV cache of 400"),
        ("sglang", Job(0, 300, 102), {}, "402 tokens cannot run in a KV cache of 400"),
        ("vllm", Job(0, 399, 1), {"draft_tokens": 3, "reserves_prompts": False}, "cannot run"),
        ("vllm", Job(0, 65, 1), {"splits_prompts": False}, "65 tokens cannot be split"),
        ("vllm", Job(0, 4, 1), {"slots": 0}, "at least one slot"),
        ("vllm", Job(0, 0, 1), {}, "needs a prompt"),
        ("sglang", Job(0, 4, 1), {"draft_tokens": 2}, "speculative decoding"),
        ("other", Job(0, 4, 1), {}, "no model of the scheduler of other"),
    ],
)
def test_what_cannot_be_replayed_is_refused_in_words(engine, job, chosen, words):
    with pytest.raises(ValueError, match=words):
        run(engine, [job], **chosen)


class OneStepAtATime(Device):
    def run(self, now, work, *_):
        assert self.steps < 100_000
        return super().run(now, work)


@pytest.mark.parametrize("seed", range(60))
def test_passing_over_decode_steps_changes_nothing(engine, seed, monkeypatch):
    random = Random(seed)
    size = random.choice([1, 4, 16])
    chosen = {
        "slots": random.choice([1, 3, 64]),
        "budget": random.choice([16, 256]),
        "blocks": random.choice([260, 400, 4000]) // size,
        "block_size": size,
        "is_async": random.random() < 0.5,
        "caches_prefixes": random.random() < 0.8,
    }
    if engine == "vllm":
        chosen |= {"chunk": random.choice([0, 5]), "draft_tokens": random.choice([0, 0, 4])}
        chosen |= {"has_priorities": random.random() < 0.5, "reserves_prompts": random.random() < 0.5}
    jobs = for_sglang(load(seed, 128, chosen.get("draft_tokens", 0), longest_output=100)[0], seed)
    cost = WITHOUT_CONTEXT if chosen.get("draft_tokens") else COST
    quick = run(engine, jobs, cost, **chosen)
    monkeypatch.setattr(module, "Device", OneStepAtATime)
    slow = run(engine, jobs, cost, **chosen)

    for name in "steps", "preemptions", "cached_tokens", "most_running", "most_blocks":
        assert getattr(quick, name) == getattr(slow, name), name
    for name in "first_token", "end", "busy", "waited":
        assert getattr(quick, name) == pytest.approx(getattr(slow, name)), name
    assert quick.most_running <= chosen["slots"]
    assert quick.most_blocks <= chosen["blocks"]
    assert all(job.arrival < first <= end for job, first, end in zip(jobs, quick.first_token, quick.end, strict=True))
