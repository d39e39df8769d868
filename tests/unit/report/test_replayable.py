"""Recordings of real vLLM become scenarios whose replay is what happened, or are refused for the right reason."""

import gzip
import json
import random
import re
from dataclasses import replace
from functools import cache
from statistics import quantiles

import msgspec
import pytest

from otel_llm_inference.report.load.reading import read
from otel_llm_inference.report.model import jobs, replayable, shared_prefixes
from otel_llm_inference.report.model.replayable import NotReplayable
from otel_llm_inference.report.model.requests import Phase
from otel_llm_inference.tuning.replay import replay
from support.prefixes import in_common
from support.rig.gpu_curve import CURVES
from support.tuning_samples import LOADS
from unit.report.reporting import SAMPLES

MEMORY, BLOCK_BYTES = 1 << 32, 16 * 2 * 2 * 2 * 64 * 4  # the rig's, and 16 tokens of K and V in its two layers


@cache
def sample(name):
    return replayable.of(read([SAMPLES / "tuning" / name]))


def p50_and_p95(times):
    """Of the TTFT, TPOT and duration, from each request's TTFT, duration and output tokens."""
    columns = zip(*((first, (end - first) / (tokens - 1), end) for first, end, tokens in times), strict=True)
    return [quantiles(each, n=20)[at] for each in columns for at in (9, 18)]


@pytest.mark.parametrize("name", LOADS)
def test_an_unchanged_replay_is_what_happened(name):
    found = sample(name)
    replayed = replay(found.scenario)
    ours = zip(found.scenario.jobs, replayed.first_token, replayed.end, strict=True)
    predicted = p50_and_p95((first - job.arrival, end - job.arrival, job.output_tokens) for job, first, end in ours)
    real = p50_and_p95((each.time_to_first_token, each.seconds, each.output_tokens) for each in found.requests)
    # A busy host slowed the synchronous sample's first seconds, and those set its p95 of TPOT and duration.
    judged = slice(2, None, 1 if LOADS[name].is_async else 2)
    assert predicted[:2] == pytest.approx(real[:2], rel=0.1, abs=0.005)
    assert predicted[judged] == pytest.approx(real[judged], rel=0.05)
    assert replayed.cached_tokens == pytest.approx(sum(each.cached_tokens for each in found.requests), rel=0.05)
    assert replayed.preemptions == pytest.approx(sum(each.preemptions for each in found.requests), rel=0.25)


@pytest.mark.parametrize("name", LOADS)
def test_a_scenario_has_the_flags_and_the_load_that_the_engine_was_given(name):
    found, load = sample(name), LOADS[name]
    limits, arrivals = found.scenario.limits, [each.arrival for each in found.scenario.jobs]
    assert (limits.slots, limits.budget, limits.blocks) == (load.slots, load.budget, load.blocks - 1)
    assert (limits.block_size, limits.is_async) == (16, load.is_async)
    assert (limits.caches_prefixes, limits.reserves_prompts) == (True, True)
    assert (len(arrivals), arrivals[0], arrivals) == (load.requests, 0, sorted(arrivals))
    assert (found.engines, found.is_offline, found.waits_for_answers) == (1, False, bool(load.clients))
    assert (found.most_blocks, found.knows_sharing) == (MEMORY // BLOCK_BYTES - 1, True)


def test_a_synchronous_engines_time_between_steps_is_counted_once():
    """The cost model learns a step with the gap before it. The rig's device says what the step alone took."""
    recorded = read([SAMPLES / "tuning/synchronous"])
    loop = recorded.metered.engine_seconds
    gap = (loop["scheduling"] + loop["outputs"] + loop["other"]) / recorded.step_count
    beyond_device = sample("synchronous").scenario.cost.times[0] / 1e9 - CURVES["8b"].seconds([(1, 0)])
    assert gap <= beyond_device < 2 * gap


def test_a_turn_shares_its_whole_conversation_although_that_was_evicted():
    found = sample("chats")
    turns = {each.response_id: each for each in found.requests}
    for request, job in zip(found.requests, found.scenario.jobs, strict=True):
        client, _, turn = request.response_id.rpartition("-")
        if before := turns.get(f"{client}-{int(turn) - 2}"):
            assert found.requests[job.shares_with] is before
            assert job.shared_tokens == (before.input_tokens + before.output_tokens - 1) // 16 * 16
        else:  # only the system prompt, which the first to arrive had to itself
            assert job.shared_tokens == (0 if request is found.requests[0] else 192)
    shared = sum(each.shared_tokens for each in found.scenario.jobs)
    assert sum(each.cached_tokens for each in found.requests) < shared * 0.8
    larger = msgspec.structs.replace(found.scenario.limits, blocks=found.most_blocks)
    assert replay(msgspec.structs.replace(found.scenario, limits=larger)).cached_tokens == pytest.approx(shared, 0.01)


def made_up(id, start, seconds=1.0, admitted=0, **known):
    phases = [Phase(admitted, admitted, "prefill")]
    like = sample("healthy").requests[0]
    return replace(like, id=id, start=round(start * 1e9), seconds=seconds, phases=phases, **known)


@pytest.mark.parametrize("seed", range(30))
def test_the_longest_match_is_found_whatever_the_order_of_admission_and_whoever_has_no_span(seed):
    chance = random.Random(seed)
    prompts = [chance.choices("ab", k=chance.randint(1, 7)) for _ in range(25)]
    order, named = chance.sample(range(25), 25), {}
    for turn, at in enumerate(order):
        tokens, other = max(((in_common(prompts[at], prompts[it]), it) for it in order[:turn]), default=(0, 0))
        named[at] = {"admitted": turn, "prefix_tokens": tokens, "prefix_id": str(other) if tokens else None}
    traced = [at for at in range(25) if at != order[0]]  # as if the first had ended before the recording began
    requests = [made_up(str(at), at, input_tokens=len(prompts[at]), **named[at]) for at in traced]
    for index, (earlier, tokens) in enumerate(shared_prefixes.of(requests)):
        matches = [in_common(prompts[traced[index]], prompts[it]) for it in traced[:index]]
        assert tokens == max(matches, default=0) == (matches[earlier] if earlier >= 0 else 0)


def test_prompts_that_an_engine_in_the_programs_process_read_together_keep_their_order():
    chance, first_step = random.Random(0), 3_700_000_001
    starts = sorted(chance.uniform(0.1, 3.6) for _ in range(200))
    requests = [made_up("", each) for each in starts]
    for each in requests:
        each.phases = [Phase(each.start, first_step, "queue"), Phase(first_step, first_step + 10**9, "prefill")]
    (ready,) = {each.arrival + each.to_engine for each in jobs.of(requests, [0] * 200)}
    assert ready == pytest.approx(3.7 - starts[0])


def closed_loop(chance, clients, seconds):
    for _ in range(clients):
        at = chance.uniform(0, 0.05)
        for _ in range(max(3, 200 // clients)):
            yield at, (length := seconds())
            at += length + chance.uniform(0.001, 0.01)


def poisson(chance, rate, seconds):
    at = 0
    return [(at := at + chance.expovariate(rate), seconds()) for _ in range(300)]


def bursts(chance, size, seconds):
    return [(at // size * 6 + chance.uniform(0, 0.05), seconds()) for at in range(300)]


def steady(chance, rate, seconds):
    return [(at / rate, seconds()) for at in range(300)]


@pytest.mark.parametrize("spread", [0.01, 0.8])
@pytest.mark.parametrize(
    ("load", "size"),
    [
        *((closed_loop, clients) for clients in (1, 4, 64, 256)),
        *((poisson, rate) for rate in (0.1, 1, 10, 50, 120, 500)),
        *((bursts, size) for size in (10, 100, 300)),
        *((steady, rate) for rate in (0.3, 2.2, 10, 50)),
    ],
)
def test_only_clients_that_wait_for_answers_are_a_closed_loop(load, size, spread):
    for chance in map(random.Random, range(5)):
        times = load(chance, size, lambda chance=chance: 2 * chance.uniform(1 - spread, 1 + spread))
        assert jobs.is_closed_loop([made_up("", *each) for each in times]) == (load is closed_loop)


@cache
def healthy():
    return "".join(gzip.decompress(each.read_bytes()).decode() for each in (SAMPLES / "tuning/healthy").iterdir())


def altered(folder, change):
    """`change` gives what is to stand for each line of the healthy sample."""
    (folder / "altered.jsonl").write_text("".join(map(change, healthy().splitlines(keepends=True))))
    return read([folder])


def setting(*settings):
    """In place of one that a replay does not read."""
    values = ",".join(json.dumps({"stringValue": each}) for each in settings)
    return lambda line: line.replace('{"stringValue":"max_logprobs=20"}', values)


def without(name, share=1):
    chance = random.Random(0)

    def change(line):
        for group in (export := json.loads(line)).get("resourceSpans", ()):
            for scoped in group["scopeSpans"]:
                kept = (
                    it for it in scoped["spans"] if it["name"] != f"llm_inference.{name}" or chance.random() > share
                )
                scoped["spans"] = list(kept)
        return f"{json.dumps(export)}\n"

    return change


REFUSALS = {
    "no cost model": without("cost_model"),
    "of 160 requests were traced": without("request", 0.1),
    "no traces of requests": without("request"),
    "lacks the engine's settings": without("startup"),
    "lacks the size of the engine's KV cache": without("kv_cache.init"),
    "no metrics": lambda line: "" if "resourceMetrics" in line else line,
    "KV offloading": setting("kv_offloading_size=4.0"),
    "a KV connector": setting("kv_connector=LMCacheConnectorV1", "kv_role=kv_both"),
    "disaggregated prefill": setting("kv_connector=NixlConnector", "kv_role=kv_consumer"),
    "prefill_schedule_interval=4": setting("prefill_schedule_interval=4"),
    "schedule_policy=lpm": setting("schedule_policy=lpm"),
    "pipeline parallelism": lambda line: line.replace("pipeline_parallel_size=1", "pipeline_parallel_size=2"),
    "ranks that step together": lambda line: line.replace("data_parallel_size=1", "data_parallel_size=2"),
    "sliding windows": lambda line: line.replace('groups","value":{"intValue":"1"', 'groups","value":{"intValue":"2"'),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_names_its_cause(reason, tmp_path):
    with pytest.raises(NotReplayable, match=reason):
        replayable.of(altered(tmp_path, REFUSALS[reason]))


def test_earlier_releases_recordings_are_refused_plainly():
    for name, reason in ("recording-v1", "lacks the engine's settings"), ("recording-with-parts", "of transformers"):
        with pytest.raises(NotReplayable, match=reason):
            replayable.of(read([SAMPLES / name]))


def with_a_copy(folder, change=str, later_seconds=0):
    """The sample beside a second launch that had the same load."""
    lines = re.sub(r'("traceId":")(\w+)', lambda found: found[1] + found[2][::-1], healthy())
    lines = re.sub(r'(UnixNano":")(\d+)', lambda found: f"{found[1]}{int(found[2]) + later_seconds * 10**9}", lines)
    (folder / "copy.jsonl").write_text(change(lines.replace('"llm-inference"', '"copy"')))
    return altered(folder, str)


def test_like_engines_are_counted_if_they_ran_together(tmp_path):
    together, in_turn = (replayable.of(with_a_copy(tmp_path, later_seconds=each)) for each in (0, 600))
    assert (together.engines, in_turn.engines) == (2, 1)
    assert together.scenario == in_turn.scenario == sample("healthy").scenario


def test_unlike_engines_are_refused(tmp_path):
    with pytest.raises(NotReplayable, match=r"differ in their settings \(max_num_seqs\)"):
        replayable.of(with_a_copy(tmp_path, lambda text: text.replace("max_num_seqs=128", "max_num_seqs=64")))


def test_the_rarer_settings_reach_the_limits(tmp_path):
    rare = "watermark=0.05", "max_num_active_seqs=100", "max_num_scheduled_tokens=2000"
    recorded = altered(tmp_path, setting(*rare, "method=ngram", "num_speculative_tokens=3"))
    limits = replayable.of(recorded).scenario.limits
    assert (limits.spare_blocks, limits.slots, limits.budget) == (1000, 100, 2000)
    assert (limits.draft_tokens, limits.looks_ahead) == (3, False)


def test_priorities_and_accepted_drafts_reach_the_jobs(tmp_path):
    def change(line):
        more = '.priority","value":{"intValue":"-3"}},{"key":"llm_inference.request.accepted_draft_tokens"'
        return line.replace(
            'request.recomputed_tokens","value":{"intValue":"0"', f'request{more},"value":{{"intValue":"9"'
        )

    for job in replayable.of(altered(tmp_path, change)).scenario.jobs:
        steps = job.output_tokens - 1 - 9
        assert (job.priority, 1 + steps * (1 + job.accepted_drafts)) == (-3, pytest.approx(job.output_tokens))


def test_the_most_blocks_are_the_pools_unless_a_setting_sized_it(tmp_path):
    def most(old):
        return replayable.of(altered(tmp_path, lambda line: line.replace(old, "unknown"))).most_blocks

    assert most("num_gpu_blocks_override") == LOADS["healthy"].blocks - 1
    assert most("kv_cache.available_bytes") is None
