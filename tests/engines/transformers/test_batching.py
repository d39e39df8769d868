"""Continuous batching on a real model, against the engine's own tables and results."""

import gc
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from rig_transformers import batching, gibibytes, greedy, prompts, stand_in_streams, tiny_model, unpinned
from transformers import CompileConfig, ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, RequestState

from engines.transformers.engine_truth import Truth
from otel_llm_inference import launch
from otel_llm_inference.capture import place
from otel_llm_inference.journal import events
from support.launching import wait_until

HYBRID = {"kind": "gemma3_text", "layers": 3, "sliding_window": 20, "sliding_window_pattern": 3}
CASES = {
    # The model, the batching, the generation, the prompts, and the kinds of preemption that must occur.
    "roomy": ({}, {"num_blocks": 64}, {"eos_token_id": [5, 9]}, prompts(4, 12), set()),
    "reset": ({}, {}, {}, prompts(4, 12), {"recompute"}),
    "swap": ({}, {"cpu_offload_space": gibibytes(32)}, {}, prompts(4, 12), {"swap"}),
    "small host pool": ({}, {"cpu_offload_space": gibibytes(3)}, {}, prompts(4, 12), {"swap", "recompute"}),
    "shared prefix in chunks": (
        {},
        {"cpu_offload_space": gibibytes(5), "max_batch_tokens": 16, "scheduler_type": "prefill_first"},
        {},
        prompts(6, 21, common=17),
        {"swap", "recompute"},
    ),
    "forks": ({}, {}, {"num_return_sequences": 3, "do_sample": True}, prompts(2, 18), {"recompute"}),
    "unequal groups": (HYBRID, {"cpu_offload_space": gibibytes(64), "num_blocks": 10}, {}, prompts(4, 12), {"swap"}),
    "asynchronous, on stand-in streams": (
        {},
        {"cpu_offload_space": gibibytes(3), "use_async_batching": True},
        {},
        prompts(4, 12),
        {"swap", "recompute"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_figures_equal_the_engines_at_every_step(reporter, case):
    model, settings, generation, inputs, modes = CASES[case]
    streams = stand_in_streams() if settings.get("use_async_batching") else nullcontext()
    with unpinned(), streams, Truth(reporter) as truth:
        results = tiny_model(**model).generate_batch(inputs, greedy(30, **generation), batching(**settings))
    assert not any(result.error for result in results.values())
    assert truth.differences[:1] == []
    assert {mode for _, mode in truth.preemptions} == modes
    assert bool(truth.most_shared) == (case in ("shared prefix in chunks", "forks"))
    assert len(truth.outcomes) >= len(truth.steps) - 1  # the last can have run ahead
    seen = reporter.read()
    assert [(sorted(step["request.ids"]), step["batch.tokens"]) for step in seen.spans("step")] == truth.steps
    assert (
        Counter((each["request.id"], each["preemption.mode"]) for each in seen.spans("preemption")) == truth.preemptions
    )
    assert len(seen.spans("request")) == len(results) == len(inputs) * generation.get("num_return_sequences", 1)
    for id, result in results.items():
        request = seen.span("request", {"request.id": id})
        assert request["gen_ai.usage.input_tokens"] == len(result.prompt_ids)
        assert request["gen_ai.usage.output_tokens"] == len(result.generated_tokens)
        parts = [seconds for key, seconds in request.attributes.items() if ".request.time." in key]
        assert sum(parts) == pytest.approx(request.seconds, abs=1e-4)
        stopped = result.generated_tokens[-1] in generation.get("eos_token_id", ())
        assert request["gen_ai.response.finish_reasons"] == ["stop" if stopped else "length"]
        assert request["request.device_blocks.peak"] == truth.peaks[id]["device"]
        assert request.get("request.host_blocks.peak", 0) == truth.peaks[id]["host"]
    outputs = sum(len(result.generated_tokens) for result in results.values())
    assert seen.total("tokens", {"token.type": "output"}) == outputs
    assert seen.total("tokens", {"token.type": "recomputed"}) == truth.recomputed
    assert seen.samples("gen_ai.server.time_to_first_token") == len(results)
    assert seen.total("kv_cache.usage", {"kv_cache.state": "active"}) == seen.total("kv_cache.retained") == 0
    assert bool(seen.points("kv_cache.limit", {"tier": "host"})) == ("cpu_offload_space" in settings)
    if case not in ("forks", "asynchronous, on stand-in streams"):
        kinds = {point["token.type"]: point.value for point in seen.points("tokens")}
        needed = kinds["input"] - kinds["cached"] + outputs - len(results) + kinds["recomputed"]
        assert sum(tokens for _, tokens in truth.steps) == needed
        assert seen.total("step.tokens", {"phase": "decode"}) == outputs - len(results) - truth.resets_while_decoding


def test_a_manager_for_each_batch_is_one_engine_and_its_cache_is_freed(reporter):
    model, caches = tiny_model(), []
    for _ in range(3):
        with model.continuous_batching_context_manager(greedy(3), continuous_batching_config=batching()) as manager:
            caches.append(weakref.ref(manager.batch_processor.cache))
            manager.add_requests(prompts(2, 5))
    del manager
    gc.collect()
    assert [each() for each in caches] == [None] * 3
    seen = reporter.read()
    assert {point.get("engine.index", 0) for point in seen.exports[-1]} == {0}
    assert [step["step.number"] for step in seen.spans("step")] == list(range(1, 10))
    assert [each["request.last_step"] for each in seen.spans("request", {"request.id": "req_0"})] == [3, 6, 9]
    assert (seen.samples("gen_ai.server.time_to_first_token"), seen.samples("inter_token_latency")) == (6, 12)


def test_a_model_that_was_made_from_a_configuration_is_named_for_its_class(reporter):
    tiny_model().generate_batch(prompts(1, 5), greedy(2), batching())
    assert reporter.read().span("request")["gen_ai.request.model"] == "LlamaForCausalLM"


def test_a_request_that_is_preempted_before_its_first_step_loses_no_tokens(reporter):
    """A prefix hit makes it active, and moves its position, although there are no blocks for the rest."""
    tiny_model().generate_batch(prompts(2, 64, common=17), greedy(4), batching())
    assert {each["preemption.tokens_lost"] for each in reporter.read().spans("preemption")} == {0}


def test_a_request_cancelled_on_the_host_gives_its_blocks_back(reporter):
    step, cancelled = ContinuousBatchingManager._generation_step, []

    def cancelling(manager):
        if not cancelled:
            cancelled.extend(manager.batch_processor.offloading_manager._request_id_to_cpu_blocks)
            for request in cancelled:
                manager.cancel_request(request)
        step(manager)

    config = batching(cpu_offload_space=gibibytes(32))
    with unpinned(), patch.object(ContinuousBatchingManager, "_generation_step", cancelling), Truth(reporter) as truth:
        manager = tiny_model().init_continuous_batching(greedy(30), config)
        manager.add_requests(prompts(4, 12))
        manager.start()
        manager.stop()
    assert truth.differences[:1] == []
    aborted = reporter.read().spans("request", {"gen_ai.response.finish_reasons": ["abort"]})
    assert [each["request.id"] for each in aborted] == cancelled != []


def test_a_step_gives_no_token_to_a_request_that_wants_none_or_that_a_failed_update_has_not_reached(reporter):
    append = RequestState.update_and_check_completion

    def failing(state, *token):
        assert (state.request_id, len(state.generated_tokens)) != (2, 2)
        return append(state, *token)

    with patch.object(RequestState, "update_and_check_completion", failing), Truth(reporter) as truth:
        manager = tiny_model().init_continuous_batching(greedy(9), batching(num_blocks=64))
        for id, tokens in ("none", 0), (1, 9), (2, 9), ("last", 9):
            manager.add_request([3, 4], request_id=id, max_new_tokens=tokens)
        manager.start()
        manager.stop()
    assert truth.outcomes == [(3, ["none"]), (3, []), (1, ["2", "last"])]


def test_a_failed_step_fails_running_and_waiting_requests(reporter):
    model = tiny_model()
    manager = model.init_continuous_batching(greedy(5), batching(max_requests_per_batch=2))
    manager.warmup()
    manager.add_requests(prompts(3, 5))
    fault = model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    manager.start()
    manager.stop()
    seen = reporter.read()
    assert [each["error.type"] for each in (*seen.spans("request"), seen.span("step"))] == ["ZeroDivisionError"] * 4
    assert seen.total("request.active") == 0
    assert (seen.span("crash")["error.type"], len(seen.span("crash")["request.ids"])) == ("ZeroDivisionError", 2)
    fault.remove()
    model.generate_batch(prompts(1, 5), greedy(2), batching())
    assert reporter.read().total("crashes") == 1
    with model.continuous_batching_context_manager(greedy(2), continuous_batching_config=batching()) as manager:
        model.lm_head.register_forward_hook(lambda *_: 1 / 0)
        manager.add_request([3])
    assert [point.value for point in reporter.read().points("crashes")] == [2]


def test_a_pause_is_no_stall(reporter):
    model, in_step = tiny_model(), threading.Event()

    def until_asked_to_pause(*_):
        if not in_step.is_set():
            in_step.set()
            wait_until(manager.background_thread_status.is_pause_requested, "the pause", 60)

    with model.continuous_batching_context_manager(greedy(3), continuous_batching_config=batching()) as manager:
        model.lm_head.register_forward_hook(until_asked_to_pause)
        manager.add_request([3])
        assert in_step.wait(60)
        with manager.pause():
            assert reporter.read().total("request.active") == 1
            for hours in 1, 2:
                reporter.exporter.tick(time.monotonic_ns() + hours * 3600 * 10**9)
            assert reporter.read().total("stalls") == 0


def test_a_warm_up_failure_that_the_engine_swallows_is_an_error(reporter):
    config = batching(varlen_compile_config=CompileConfig(backend="eager", mode="default"), max_requests_per_batch=1)
    with patch("torch.compile", lambda *_, **__: lambda *_: 1 / 0):
        manager = tiny_model().init_continuous_batching(greedy(5), config)
        manager.warmup()
    assert manager.warmed_up
    seen = reporter.read()
    assert seen.span("warmup.phase", {"phase": "prefill"})["error.type"] == "ZeroDivisionError"
    assert seen.span("warmup")["error.type"] == "ZeroDivisionError"


def test_a_size_that_the_program_warms_itself_is_part_of_the_engines_warm_up(reporter):
    config = batching(varlen_compile_config=CompileConfig(backend="eager", mode="default"), max_requests_per_batch=1)
    model, engines = tiny_model(), []
    with patch("torch.compile", lambda function, **_: function):
        manager = model.init_continuous_batching(greedy(5), config)
        manager.warmup()
    model.lm_head.register_forward_hook(lambda *_: engines.append(place.here().engine))
    before = len(reporter.read().spans("warmup.phase"))
    with torch.no_grad():
        assert manager.batch_processor.model_runner.run_one_warmup(model, 16, max_kv_read=0)
    (added,) = reporter.read().spans("warmup.phase")[before:]
    assert (added["engine.name"], added["batch.tokens"]) == ("transformers", 16)
    assert [each is not None for each in engines] == [True]  # which is where a compile would belong


# The oldest release has no `num_sectors`.
SIZES = [{"num_blocks": 14}, *[{"num_blocks": 14, "num_sectors": 9}] * hasattr(ContinuousBatchingConfig, "num_sectors")]


@pytest.mark.parametrize("size", SIZES)
def test_the_setting_that_sized_the_pool_is_its_blocks_less_the_reserved(reporter, size):
    tiny_model().generate_batch(prompts(1, 5), greedy(2), batching(**size))
    seen, (name, value) = reporter.read(), [*size.items()][-1]
    assert f"{name}={value}" in seen.span("startup")["engine.settings"]
    reserved = seen.total("kv_cache.usage", {"kv_cache.state": "reserved"})
    assert (seen.span("kv_cache.init")["kv_cache.blocks"] - reserved, reserved) == (value, 2)


def test_only_the_real_cache_is_reported_when_the_engine_sizes_it(reporter):
    manager = tiny_model().init_continuous_batching(greedy(2), batching(num_blocks=None, max_memory_percent=0.002))
    manager.warmup()
    cache, seen = manager.batch_processor.cache, reporter.read()
    assert seen.span("kv_cache.init")["kv_cache.bytes"] == cache.cache_tensor.nbytes
    assert len(seen.spans("warmup.phase", {"phase": "profile"})) == hasattr(manager, "_run_probe_and_infer_num_sectors")


def test_figures_recover_after_the_journal_overruns(reporter):
    def flooding(manager):
        if manager.current_batch == 15:
            for _ in range(600):
                launch.record(events.TaskEnded(0, 0, {"x": "x" * 2000}, None))
        step(manager)

    config = batching(cpu_offload_space=gibibytes(32))
    with unpinned(), Truth(reporter) as truth:
        step = ContinuousBatchingManager._generation_step
        with patch.object(ContinuousBatchingManager, "_generation_step", flooding):
            tiny_model().generate_batch(prompts(4, 12), greedy(30), config)
    assert reporter.read().total("dropped", {"dropped.reason": "overrun"}) > 0
    assert [number for number, *_ in truth.differences if number != 16] == []


def test_a_steady_step_runs_the_same_python_at_any_batch_size(reporter):
    def lines_in_steady_steps(count):
        step, lines = ContinuousBatchingManager._generation_step, []

        def trace(frame, event, argument):
            if "otel_llm_inference" in frame.f_code.co_filename:
                lines.append(event)
                return trace
            return None

        def traced(manager):
            sys.settrace(trace if manager.current_batch == 3 else None)
            step(manager)

        manager = tiny_model().init_continuous_batching(greedy(7), batching(page_size=16, num_blocks=64))
        manager.add_requests(prompts(count, 2))
        with patch.object(ContinuousBatchingManager, "_generation_step", traced):
            manager.start()
            manager.stop()
        return len(lines)

    assert 0 < lines_in_steady_steps(2) == lines_in_steady_steps(24)
