"""After every step of the real V0 engine, our figures equal a direct count of its block tables."""

import sys
from collections import Counter
from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest
from rig_v0_engine import ARGUMENTS
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.utils import Device

import otel_llm_inference
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder

pytestmark = pytest.mark.engine
BLOCK = ARGUMENTS["block_size"]
SEEDS = range(3)
SWAP, CACHING = {"preemption_mode": "swap"}, {"enable_prefix_caching": True}
CHUNKED = {"enable_chunked_prefill": True, "max_num_batched_tokens": 24}
SYNCHRONOUS = {"disable_async_output_proc": True}
# A roomy pool: vLLM crashes if it resumes a request that is longer than its window in a tight one.
WINDOW = {"hf_overrides": {"sliding_window": 8}, "blocks": 128}
# Options, and what their runs must meet with to prove anything.
CASES = {
    "recompute": ({}, {"recompute"}),
    "swap": (SWAP, {"swap", "host active", "aborted on the host"}),
    "swap, synchronous outputs": (SWAP | SYNCHRONOUS, {"swap"}),
    "swap, prefix caching": (SWAP | CACHING, {"swap", "shared", "device cached", "host cached", "hit"}),
    "swap, chunked prefill": (SWAP | CHUNKED, {"swap"}),
    "recompute, chunked prefill, prefix caching": (CHUNKED | CACHING, {"recompute", "shared", "hit"}),
    "sliding window": (WINDOW, {"device reserved"}),
    "no swap space": ({"swap_space": 0}, {"recompute"}),
}


def build(blocks, **options):
    return LLMEngine.from_engine_args(EngineArgs(**ARGUMENTS | options, num_gpu_blocks_override=blocks))


def worker_of(engine):
    return engine.model_executor.driver_worker.worker


def count_directly(scheduler):
    manager = scheduler.block_manager
    null = manager.block_allocator._null_block
    held, slots = {}, {}
    for group in (*scheduler.running, *scheduler.swapped, *scheduler.waiting):
        for sequence in group.seqs:
            for block in getattr(manager.block_tables.get(sequence.seq_id), "blocks", ()):
                if block is not null:
                    tier = "device" if block.block_id < manager.num_total_gpu_blocks else "host"
                    held.setdefault((tier, group.request_id), set()).add(block.block_id)
                    slots[tier, block.block_id] = len(block.token_ids)
    pools = {}
    for tier, device in ("device", Device.GPU), ("host", Device.CPU):
        allocator = manager.block_allocator._allocators[device]
        if allocator.all_block_ids:
            active = {block for where, block in slots if where == tier}
            pools[tier, "active"] = len(active)
            pools[tier, "cached"] = len(set(getattr(allocator, "_cached_blocks", {}).values()) - active)
            pools[tier, "free"] = len(getattr(allocator, "_hashless_allocator", allocator)._free_block_indices)
            pools[tier, "reserved"] = int(tier == "device" and null is not None)
    holders = Counter(block for (tier, _), blocks in held.items() if tier == "device" for block in blocks)
    filled = [tokens for (tier, _), tokens in slots.items() if tier == "device"]
    return (
        {key: len(blocks) for key, blocks in held.items()},
        pools,
        sum(count for count in holders.values() if count > 1),
        {(): sum(filled) / len(filled) / BLOCK} if filled else {},
    )


def compare(engine, reported):
    """Return the names of the figures that are not zero."""
    scheduler, worker = engine.scheduler[0], worker_of(engine)
    held, pools, shared, fill = count_directly(scheduler)
    reported.catch_up()
    ours = reported.metric("kv_cache.request.usage", "tier", "request.id")
    assert {key: blocks for key, blocks in ours.items() if blocks} == held
    assert reported.metric("kv_cache.usage", "tier", "kv_cache.state") == pools
    assert reported.metric("kv_cache.shared") == {(): shared}
    assert reported.metric("kv_cache.fill") == pytest.approx(fill)
    assert reported.metric("kv_cache.retained") == {(): 0}
    queues = {(state,): len(getattr(scheduler, state)) for state in ("running", "waiting", "swapped")}
    assert reported.metric("request.active", "request.state") == queues
    moved = {("to_host",): worker.swapped_out, ("to_device",): worker.swapped_in}
    assert reported.metric("kv_cache.io", "direction") == (moved if ("host", "free") in pools else {})
    preemptions = reported.metric("preemptions", "preemption.mode")
    assert preemptions[scheduler.user_specified_preemption_mode or "recompute",] == scheduler.num_cumulative_preemption
    assert sum(preemptions.values()) == scheduler.num_cumulative_preemption
    return {" ".join(key) for key, value in {**pools, **preemptions, ("shared",): shared}.items() if value}


def play(engine, reported, random):
    scheduler, groups, met = engine.scheduler[0], {}, set()
    arrivals = sorted(random.randrange(30) for _ in range(12))
    for step in range(2000):
        while arrivals and arrivals[0] <= step:
            own = [random.randrange(100, 900) for _ in range(random.choice([0, 1, 5, 12]))]
            prompt = [random.choice([3, 4])] * random.choice([8, 16, 19]) + own
            params = SamplingParams(max_tokens=random.randint(1, 40), n=random.choice([1, 1, 1, 2]))
            engine.add_request(f"r{len(arrivals)}", {"prompt_token_ids": prompt}, params)
            groups |= {group.request_id: group for group in scheduler.waiting}
            del arrivals[0]
        # With prefix caching, vLLM crashes if it aborts a request that is swapped out.
        may_abort = not (scheduler.swapped and engine.cache_config.enable_prefix_caching)
        queue = scheduler.swapped or scheduler.running or scheduler.waiting
        if random.random() < 0.05 and may_abort and queue:
            met |= {"aborted on the host"} if queue is scheduler.swapped else set()
            engine.abort_request(random.choice(queue).request_id.partition("_")[0])
            compare(engine, reported)
        if engine.has_unfinished_requests():
            engine.step()
        elif not arrivals:
            return groups, met
        met |= compare(engine, reported)
    raise AssertionError("the engine never finished")


def compare_histories(engine, reported, groups):
    batches = worker_of(engine).batches
    steps = reported.spans("step")
    assert [set(step["request.ids"]) for step in steps] == [set(batch) for batch in batches]
    for phase in "prefill", "decode":
        told = [sum(each["tokens"] for each in batch.values() if each["phase"] == phase) for batch in batches]
        assert [step[f"batch.{phase}_tokens"] for step in steps] == told
    requests = {request["request.id"]: request for request in reported.spans("request")}
    assert requests.keys() == groups.keys()
    tokens = {id: sum(sequence.get_output_len() for sequence in group.seqs) for id, group in groups.items()}
    assert reported.metric("tokens", "token.type")["output",] == sum(tokens.values())
    for id, request in requests.items():
        status = max(sequence.status for sequence in groups[id].seqs)
        assert request["gen_ai.response.finish_reasons"] == (status.get_finished_reason(status),)
        assert request["gen_ai.usage.output_tokens"] == tokens[id]
        numbers = [number for number, batch in enumerate(batches, 1) if id in batch] or [None]
        assert (request.get("request.first_step"), request.get("request.last_step")) == (numbers[0], numbers[-1])
    return {"hit"} if any(request["gen_ai.usage.cache_read.input_tokens"] for request in requests.values()) else set()


@pytest.mark.parametrize("case", CASES)
def test_our_figures_equal_a_direct_count(instrumented, case):
    (options, wanted), met = CASES[case], set()
    for seed in SEEDS:
        random = Random(f"{case} {seed}")
        with instrumented() as reported:
            engine = build(**{"blocks": random.randint(14, 24)} | options)
            groups, seen = play(engine, reported, random)
            met |= seen | compare_histories(engine, reported, groups)
            if hasattr(engine, "reset_prefix_cache"):
                engine.reset_prefix_cache()
                assert "device cached" not in compare(engine, reported)
    assert wanted <= met


def test_sequences_of_one_request_count_their_common_blocks_once(instrumented):
    """Before 0.6.4 the engine forks a sequence for each sample. The scheduler still can, so it is told to."""
    with instrumented() as reported:
        engine = build(14, **SYNCHRONOUS)
        scheduler = engine.scheduler[0]
        engine.add_request("forked", {"prompt_token_ids": [3] * 19}, SamplingParams())
        engine.step()
        (group,) = scheduler.running
        child = group.first_seq.fork(1000)
        group.seqs.append(child)
        group.is_single_seq = False
        scheduler.fork_seq(group.first_seq, child)
        _, outputs, _ = scheduler.schedule()
        assert len(outputs.blocks_to_copy) == 1
        compare(engine, reported)
        assert reported.metric("kv_cache.request.usage", "tier", "request.id")["device", "forked"] == 4
        engine.abort_request("forked")
        compare(engine, reported)


def test_a_prompt_that_can_never_fit_has_a_trace(instrumented):
    with instrumented() as reported:
        engine = build(14)
        engine.scheduler[0].block_manager.watermark_blocks = 10
        engine.add_request("huge", {"prompt_token_ids": [3] * 60}, SamplingParams())
        (answer,) = engine.step()
        (request,) = reported.spans("request")
        assert request["gen_ai.response.finish_reasons"] == (answer.outputs[0].finish_reason,)


def test_requests_fail_when_swap_space_runs_out(instrumented):
    with instrumented() as reported, patch("rig_v0_worker.RigWorker.swap_blocks", 1):
        engine = build(12, **SWAP)
        for id in "ab":
            engine.add_request(id, {"prompt_token_ids": [3] * 40}, SamplingParams(max_tokens=40))
        with pytest.raises(RuntimeError, match="swap space"):
            list(iter(engine.step, None))
        reported.follower.finish()
        assert [request["error.type"] for request in reported.spans("request")] == ["RuntimeError"] * 2


def test_our_python_does_not_grow_with_a_steady_batch(instrumented):
    product = str(Path(otel_llm_inference.__file__).parent)

    def lines_in_a_step(size):
        lines = []

        def trace(frame, *_):
            if frame.f_code.co_filename.startswith(product):
                lines.append(frame.f_lineno)
                return trace
            return None

        with instrumented():
            engine = build(64)
            for id in range(size):
                engine.add_request(str(id), {"prompt_token_ids": [3] * 9}, SamplingParams())
            for _ in range(3):
                engine.step()
            sys.settrace(trace)
            engine.step()
            sys.settrace(None)
            assert len(worker_of(engine).batches[-1]) == size
        return len(lines)

    assert lines_in_a_step(16) == lines_in_a_step(2) > 0


def test_a_table_that_grows_is_not_recorded_whole_again(instrumented):
    with instrumented():
        engine = build(64)
        engine.add_request("a", {"prompt_token_ids": [3] * 5 * BLOCK}, SamplingParams(max_tokens=99, ignore_eos=True))
        engine.step()
        with patch.object(SchedulerRecorder, "blocks", autospec=True, side_effect=SchedulerRecorder.blocks) as blocks:
            for _ in range(3 * BLOCK):
                engine.step()
    changes = [call.args[1] for call in blocks.call_args_list]
    assert [(len(each.grown["a"][0]), each.tables) for each in changes] == [(1, {})] * 3


def test_an_early_v1_engine_is_called_unsupported_once(instrumented, caplog):
    from vllm.v1.engine.llm_engine import LLMEngine as EarlyEngine

    with instrumented():
        for _ in range(2):
            with pytest.raises(ValueError, match="VLLM_USE_V1"):
                EarlyEngine(None, None, False)
    (warning,) = [record.message for record in caplog.records if record.name == "otel_llm_inference"]
    assert "V1 engine of vLLM 0.9.2 is not supported" in warning
