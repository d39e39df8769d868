"""What holds requests back, and what they add to a step, set against what vLLM's own scheduler did."""

from collections import Counter
from random import Random

import pytest
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import Request, RequestStatus

from engines.vllm.cases import FULL, MAMBA, MIXED, SLIDING, Arrival, Case
from engines.vllm.reporting import attributes, reporting
from engines.vllm.traffic import Life, Traffic
from otel_llm_inference.journal import events

pytestmark = pytest.mark.engine


def engine_of(reporter):
    reporter.read()
    [engine] = reporter.exporter.launch.engines.values()
    return engine


def recorded(reporter, kind):
    """A list that gains each event of that kind as the reporter reads it."""
    found, feed = [], reporter.exporter.feed

    def noting(records):
        found.extend(event for record in records for event in record.events if isinstance(event, kind))
        feed(records)

    reporter.exporter.feed = noting
    return found


def note_refusals(scheduler):
    """A list that gains each request which the cache manager has no blocks for."""
    refused, allocate = [], scheduler.kv_cache_manager.allocate_slots

    def noting(request, *arguments, **more):
        if (blocks := allocate(request, *arguments, **more)) is None:
            refused.append(request)
        return blocks

    scheduler.kv_cache_manager.allocate_slots = noting
    return refused


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("is_small", [True, False])
@pytest.mark.parametrize("windows", [FULL, MIXED, SLIDING, MAMBA], ids=str)
def test_a_step_lacks_what_the_scheduler_ran_out_of(windows, is_small, steps_in_flight):
    random, truth, wrong = Random(1), Counter(), []
    arrivals = [Arrival(turn // 2, own_tokens=random.randint(5, 230), max_tokens=12) for turn in range(40)]
    blocks = (18 if windows == SLIDING else 35) if is_small else 2000
    limits = {"block_size": 16, "token_budget": 72, "longest": 256, "blocks": blocks}
    with reporting(ring_bytes=1 << 20) as reporter:
        traffic = Traffic(Case(arrivals, windows=windows, steps_in_flight=steps_in_flight, **limits))
        refused, steps = note_refusals(scheduler := traffic.scheduler), 0
        for call in traffic.play():
            is_step, steps = len(traffic.batch_sizes) > steps, len(traffic.batch_sizes)
            if call == "schedule" and is_step and scheduler.waiting:
                truth[lacked := "kv_blocks" if refused else "token_budget"] += 1
                if (said := engine_of(reporter).steps.in_flight[steps].blocked_by) != lacked:
                    wrong.append((steps, lacked, said))
            refused.clear()
    assert truth["token_budget"] > 10
    assert (truth["kv_blocks"] > 10) == is_small
    assert wrong == []


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(("windows", "drafts"), [(FULL, 0), (MIXED, 0), (SLIDING, 0), (MAMBA, 0), (MAMBA, 3)], ids=str)
def test_a_request_needs_the_blocks_that_the_scheduler_asks_for(windows, drafts, prefix_caching):
    options = {"windows": windows, "draft_tokens": drafts, "prefix_caching": prefix_caching}
    with reporting() as reporter:
        traffic = Traffic(Case([], block_size=16, token_budget=32, longest=512, **options))
        cache = traffic.scheduler.kv_cache_manager
        for tokens in 1, 16, 17, 100, 500:
            traffic.add(id := f"r{tokens}", [tokens] * tokens, Arrival())
            nothing = cache.empty_kv_cache_blocks.blocks
            asked = cache.coordinator.get_num_blocks_to_allocate(id, tokens, nothing, 0, 0, 0, tokens, True)
            engine = engine_of(reporter)
            assert engine.admission.blocks_for(engine.scheduler.requests[id])[0] == asked, tokens


def with_encoder(budget, **options):
    """What a vision model's configuration comes to, in the scheduler."""
    traffic = Traffic(Case([Arrival(max_tokens=40)], block_size=16, longest=512, prefix_caching=False, **options))
    traffic.scheduler.max_num_encoder_input_tokens = budget
    traffic.scheduler.encoder_cache_manager = EncoderCacheManager(budget)
    return traffic


def add_images(traffic, id, text, *images, field="pixel_values"):
    """Each image is its name and its tokens. They follow so many tokens of text."""
    features, at = [], text
    for name, tokens in images:
        features.append(MultiModalFeatureSpec({field: None}, "image", name, PlaceholderRange(at, tokens)))
        at += tokens
    request = Request(id, [5] * (at + 3), SamplingParams(max_tokens=2), None, mm_features=features)
    traffic.lives[id] = Life(request, None)
    traffic.scheduler.add_request(request)


def test_only_inputs_that_run_through_the_encoder_are_recorded():
    with reporting(measures_fill=False) as reporter:
        encoded, traffic = recorded(reporter, events.InputsEncoded), with_encoder(1000, token_budget=100)
        calls = traffic.play()
        while len(traffic.batch_sizes) < 3:
            next(calls)
        next(calls)
        add_images(traffic, "two", 4, ("cat", 30), ("dog", 20))
        add_images(traffic, "cached", 4, ("cat", 30))
        add_images(traffic, "late", 150, ("hen", 40))
        add_images(traffic, "embedded", 4, ("fox", 10), field="image_embeds")
        list(calls)
    assert [(each.number, each.tokens) for each in encoded] == [(4, {"two": [30, 20]}), (6, {"late": [40]})]
    assert traffic.lives["late"].steps[:3] == [4, 5, 6]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("text", [0, 4], ids=["in the queue", "half done"])
def test_a_request_that_the_encoders_budget_holds_back_waits_for_the_token_budget(text, steps_in_flight):
    ids, left_out = [f"image{number}" for number in range(5)], Counter()
    with reporting(measures_fill=False) as reporter:
        traffic = with_encoder(100, steps_in_flight=steps_in_flight)
        calls = traffic.play()
        while len(traffic.batch_sizes) < 3:
            next(calls)
        for id in ids:
            add_images(traffic, id, text, (id, 60))
        for call in calls:
            if call == "schedule":
                step, live = len(traffic.batch_sizes), traffic.scheduler.requests
                lives = {id: traffic.lives[id] for id in ids if id in live}
                out = {
                    id for id, it in lives.items() if step not in it.steps and it.request.num_computed_tokens <= text
                }
                assert engine_of(reporter).admission.held == dict.fromkeys(out, "token_budget")
                left_out.update(out)
        reporter.follower.finish()
        spans = {each["request.id"]: each for each in map(attributes, reporter.spans("request"))}
    assert left_out.keys() == set(ids[2 if text else 1 :])  # the second has its text to begin with
    assert {id for id in ids if "request.time.queue.token_budget" in spans[id]} == left_out.keys()


OPTIONS = [
    ({}, None),
    ({"temperature": 0.5, "top_k": 5, "top_p": 0.9, "logit_bias": {}, "presence_penalty": 0}, None),
    ({"logprobs": 20}, (20, None, False, False)),
    ({"logprobs": 0}, (0, None, False, False)),
    ({"logprobs": -1}, (1000, None, False, False)),  # the rig's whole vocabulary
    ({"logprob_token_ids": [4, 5]}, (2, None, False, False)),
    ({"prompt_logprobs": 1}, (None, 1, False, False)),
    ({"repetition_penalty": 1.1}, (None, None, True, False)),
    ({"frequency_penalty": -0.5}, (None, None, True, False)),
    ({"logit_bias": {5: 1.0}}, (None, None, True, False)),
    ({"structured_outputs": StructuredOutputsParams(regex="a+")}, (None, None, False, True)),
]


@pytest.mark.parametrize("is_busy", [False, True])
def test_only_costly_sampling_options_are_recorded(is_busy):
    """The extension takes the requests that arrive at a busy engine."""
    with reporting(measures_fill=False) as reporter:
        described, traffic = recorded(reporter, events.SamplingDescribed), Traffic(Case([Arrival(max_tokens=40)]))
        calls = traffic.play()
        while is_busy and len(traffic.batch_sizes) < 3:
            next(calls)
        for number, (options, _) in enumerate(OPTIONS):
            traffic.scheduler.add_request(Request(str(number), [5], SamplingParams(**options), None))
        traffic.scheduler.finish_requests(list(traffic.scheduler.requests), RequestStatus.FINISHED_ABORTED)
    found = {int(it.request): (it.logprobs, it.prompt_logprobs, it.has_penalties, it.is_structured) for it in described}
    assert found == {number: expected for number, (_, expected) in enumerate(OPTIONS) if expected}
