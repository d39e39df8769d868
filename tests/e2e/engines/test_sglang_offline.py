"""The real SGLang's offline engine, in its normal loop and with pages of one token. Only `sgl_kernel` is a stub."""

import json
import random
from collections import Counter

import pytest

from otel_llm_inference import native
from otel_llm_inference.journal import events
from otel_llm_inference.report.model import replayable
from support import advised_flags, sglang_runs
from support.launching import PROGRAMS, Launch
from support.recordings import recorded_by

pytestmark = pytest.mark.engine
POOL = 1024


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    command = ["python", PROGRAMS / "sglang_offline.py", POOL, "chats", "crowd", "costly", "singles"]
    variables = sglang_runs.variables("truth", "images") | {"OTEL_LLM_INFERENCE_DUMP_DIR": "dump"}
    variables[native.OFF_VARIABLE] = 1  # the server's test has the extension
    return Launch(folder, command, "sglang", variables).finish()


def request(run, name):
    return run.telemetry.span("request", {"request.id": name})


def test_every_step_is_as_the_scheduler_has_it(run):
    assert sglang_runs.steps_in(sglang_runs.journals_in(run.folder)) == sglang_runs.truth(run.folder)


def test_every_request_is_as_its_caller_was_told(run):
    steps = sglang_runs.truth(run.folder)
    for name, told in run.result.items():
        ours = request(run, name)
        assert ours["gen_ai.response.finish_reasons"] == [told["finish_reason"]["type"]]
        assert ours["gen_ai.usage.input_tokens"] == told["prompt_tokens"]
        assert ours["gen_ai.usage.output_tokens"] == told["completion_tokens"]
        assert ours["gen_ai.usage.cache_read.input_tokens"] == told["cached_tokens"]
        assert ours["request.preemptions"] == told["num_retractions"]
        assert ours["request.device_blocks.peak"] == max(step["pages"].get(name, 0) for step in steps)
        numbers = [step["step"] for step in steps if name in step["batch"]]
        assert (ours["request.first_step"], ours["request.last_step"]) == (numbers[0], numbers[-1])
    assert run.result["aborted"]["finish_reason"]["type"] == "abort"
    assert request(run, "too-long")["error.type"] == "ValueError"


def recorded(run, kind):
    records = [record for journal in sglang_runs.journals_in(run.folder) for record in journal.records]
    return [event for record in records for event in record.events if isinstance(event, kind)]


def test_only_images_that_miss_the_embedding_cache_are_recorded(run):
    encoded = {each.number: each.tokens for each in recorded(run, events.InputsEncoded)}
    first, second = (request(run, name)["request.first_step"] for name in ("album", "album-again"))
    assert encoded == {first: {"album": [6, 9]}, second: {"album-again": [4]}}


def test_only_costly_sampling_options_are_recorded(run):
    described = recorded(run, events.SamplingDescribed)
    assert {each.request: (each.logprobs, each.prompt_logprobs, each.has_penalties) for each in described} == {
        "ranked": (5, None, False),
        "penalised": (None, None, True),
        "scored": (0, 0, False),
    }


def test_totals(run):
    told, total = run.result.values(), run.telemetry.total
    for kind, theirs in ("input", "prompt"), ("output", "completion"), ("cached", "cached"):
        assert total("tokens", {"token.type": kind}) == sum(each[f"{theirs}_tokens"] for each in told)
    assert total("preemptions") == sum(each["num_retractions"] for each in told) > 0
    assert total("kv_cache.limit") == POOL
    assert total("kv_cache.evictions") == sglang_runs.truth(run.folder)[-1]["evictions"] > 0
    assert not run.telemetry.points("kv_cache.shared")
    assert not run.telemetry.spans("crash")


def test_a_crowd_waits_for_blocks_that_are_free_but_promised(run):
    last = request(run, "crowd-11")
    waits = {key.rpartition(".")[2]: value for key, value in last.attributes.items() if ".time.queue." in key}
    assert max(waits, key=waits.get) == "kv_blocks"


def test_a_lone_request_is_held_up_by_nobody(run):
    assert not any(request(run, f"chat-{turn}").get("request.time.interference", 0) > 1e-6 for turn in range(70))


def test_misses_have_their_causes(run):
    def misses(name):
        return {key.rpartition(".")[2]: each for key, each in request(run, name).attributes.items() if "miss" in key}

    assert misses("traced") == {"new": 300}
    assert misses("again") == {"partial_block": 1}
    assert misses("scored") == {"other": 300 - run.result["scored"]["cached_tokens"]} == {"other": 230}
    assert misses("flushed") == {"reset": 288, "new": 12}  # the end has no digest
    causes = sum((Counter(misses(f"chat-{turn}")) for turn in range(70)), Counter())
    assert causes.keys() == {"new", "evicted"}


def test_the_run_is_a_scenario_in_which_each_turn_goes_on_from_its_last(run):
    found = replayable.of(recorded_by(run))
    limits, jobs = found.scenario.limits, dict(zip((it.id for it in found.requests), found.scenario.jobs, strict=True))
    assert (limits.engine, limits.blocks, limits.block_size, limits.budget) == ("sglang", POOL, 1, 256)
    assert (limits.is_async, found.is_offline, found.most_blocks) == (False, True, None)
    draw, last_turns = random.Random(0), {}  # as the program draws them
    for name in (f"chat-{turn}" for turn in range(70)):
        chat, _ = draw.randrange(12), draw.randint(15, 50)
        if before := last_turns.get(chat):
            computed = run.result[before]["prompt_tokens"] + run.result[before]["completion_tokens"] - 1
            assert jobs[name].shared_tokens == max(computed // 16 * 16, run.result[name]["cached_tokens"])
            assert found.requests[jobs[name].shares_with].id == before
        last_turns[chat] = name
    assert (found.requests[jobs["flushed"].shares_with].id, jobs["flushed"].shared_tokens) == ("traced", 288)
    assert (jobs["aborted"].is_measured, jobs["aborted"].stops_itself, jobs["aborted"].max_tokens) == (False, True, 800)
    assert (jobs["chat-0"].ignores_eos, jobs["crowd-0"].ignores_eos) == (True, False)


def test_a_request_is_in_its_callers_trace(run):
    assert request(run, "traced").parent_id == run.telemetry.span("caller").id


def test_every_flag_that_advice_names_is_in_its_parser(run):
    assert advised_flags.of("sglang") - set(json.loads((run.folder / "flags.json").read_text())) == set()


def test_settings_that_it_chose_itself_are_recorded(run):
    settings = dict(each.split("=") for each in run.telemetry.span("startup")["engine.settings"])
    assert 0 < float(settings["mem_fraction_static"]) <= 1
    assert int(settings["max_running_requests"]) >= max(len(step["batch"]) for step in sglang_runs.truth(run.folder))


def test_start_up_is_one_trace_of_both_processes(run):
    telemetry = run.telemetry
    root = telemetry.span("startup")
    for name in "worker.init", "device.init", "model.load", "kv_cache.init", "warmup", "scheduler.init":
        assert root in telemetry.ancestors(telemetry.span(name))
    assert {each["role"] for each in telemetry.spans("imports")} == {"program", "engine_core"}
    cache = telemetry.span("kv_cache.init")
    assert (cache["kv_cache.blocks"], cache["kv_cache.layout"]) == (POOL, [f"4 x ({POOL + 1}, 2, 64) float16"])
    assert telemetry.total("kv_cache.memory.limit") == POOL * 4 * 2 * 64 * 2


def test_the_input_dump_says_that_it_does_not_apply(run):
    assert run.output.count("The input dump does not cover SGLang") == 1
