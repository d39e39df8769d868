"""`generate()` on a real model, against its results and the forward calls that it really made."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from rig_transformers import prompts, tiny_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DynamicCache,
    LlavaConfig,
    LlavaForConditionalGeneration,
    StoppingCriteria,
    T5Config,
)

import otel_llm_inference
from otel_llm_inference.engines.transformers import cache_bytes, sequences

ENDS = [5, 9, 17, 23]


def padded(lengths):
    ids = torch.tensor(
        [[0] * (max(lengths) - n) + row[:n] for n, row in zip(lengths, prompts(len(lengths), 20), strict=True)]
    )
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def size_of(cache):
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def by_row(seen):
    return sorted(seen.spans("request"), key=lambda span: span["request.id"])


GENERATIONS = {
    "greedy": ([6, 9, 4, 7], {}),
    "sampled twice": ([6, 9], {"do_sample": True, "num_return_sequences": 2}),
    "beams": ([6, 9], {"num_beams": 3, "num_return_sequences": 2}),
    "static cache": ([6, 9], {"cache_implementation": "static"}),
    "prompt in chunks": ([9], {"prefill_chunk_size": 4}),
    "no cache": ([6], {"use_cache": False}),
    "draft model": ([6], {"assistant_model": True}),
}


@pytest.mark.parametrize("case", GENERATIONS)
def test_requests_steps_and_bytes_equal_the_engines(reporter, case):
    (lengths, options), model, calls, sizes = GENERATIONS[case], tiny_model(), [], []
    if "assistant_model" in options:
        options = {"assistant_model": tiny_model(layers=1)}

    def on_forward(module, args, kwargs, output):
        calls.append(kwargs["input_ids"].numel())
        reported = reporter.read().points("kv_cache.memory.usage")
        assert [point.value for point in reported] == sizes[-1:] or case == "draft model"  # which crops its cache
        sizes.extend(size_of(cache) for cache in output.values() if hasattr(cache, "layers"))

    model.register_forward_hook(on_forward, with_kwargs=True)
    result = model.generate(**padded(lengths), max_new_tokens=12, eos_token_id=ENDS, **options)
    seen, rows = reporter.read(), result[:, max(lengths) :].tolist()
    outputs = [next((at + 1 for at, token in enumerate(row) if token in ENDS), len(row)) for row in rows]
    requests = by_row(seen)
    assert [each["gen_ai.usage.output_tokens"] for each in requests] == outputs
    inputs = [length for length in lengths for _ in range(options.get("num_return_sequences", 1))]
    assert [each["gen_ai.usage.input_tokens"] for each in requests] == inputs
    reasons = [["stop" if set(row) & set(ENDS) else "length"] for row in rows]
    assert [each["gen_ai.response.finish_reasons"] for each in requests] == reasons
    assert case != "greedy" or len(set(outputs)) > 1
    assert [step["batch.tokens"] for step in seen.spans("step")] == calls
    assert seen.spans("step")[0]["batch.prefill_tokens"] > 0 == seen.spans("step")[-1]["batch.prefill_tokens"]
    assert [seen.total("tokens", {"token.type": kind}) for kind in ("input", "output")] == [sum(inputs), sum(outputs)]
    assert seen.samples("gen_ai.server.time_to_first_token") == len(rows)
    if case not in ("draft model", "beams"):
        assert seen.samples("inter_token_latency") == sum(outputs) - len(rows)
    if case != "draft model":
        assert {each.get("request.device_bytes.peak") for each in requests} == {
            sizes[-1] // len(rows) if sizes else None
        }
    assert not [
        point.name for point in seen.exports[-1] if "kv_cache" in point.name and "memory.usage" not in point.name
    ]
    assert not [key for key in requests[0].attributes if "block" in key]


def test_a_stopping_criterion_of_the_users_ends_one_row(reporter):
    class FirstRow(StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            return torch.tensor([input_ids.shape[1] >= 8, False])

    tiny_model().generate(**padded([5, 5]), max_new_tokens=6, stopping_criteria=[FirstRow()])
    endings = [
        (each["gen_ai.usage.output_tokens"], *each["gen_ai.response.finish_reasons"])
        for each in by_row(reporter.read())
    ]
    assert endings == [(3, "stop"), (6, "length")]


@pytest.mark.parametrize("calls_the_mixin", [False, True])
def test_a_model_that_prepares_its_own_inputs_has_one_step_for_each_pass(reporter, calls_the_mixin):
    config = AutoConfig.for_model("openai-gpt", vocab_size=64, n_embd=8, n_layer=1, n_head=2)
    model, calls = tiny_model() if calls_the_mixin else AutoModelForCausalLM.from_config(config).eval(), []

    class Overriding(type(model)):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return super().prepare_inputs_for_generation(*args, **kwargs)

    if calls_the_mixin:
        model.__class__ = Overriding
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs["input_ids"].numel()), with_kwargs=True)
    model.generate(torch.tensor(prompts(1, 5)), max_new_tokens=3)
    seen = reporter.read()
    assert [step["batch.tokens"] for step in seen.spans("step")] == calls
    assert (len(calls), seen.samples("gen_ai.server.time_to_first_token")) == (3, 1)


def test_a_mask_of_floats_gives_whole_and_exact_counts(reporter):
    ids = torch.tensor([[0, *prompts(1, 301)[0]]])
    tiny_model().generate(ids, attention_mask=(ids != 0).bfloat16(), max_new_tokens=1)
    assert repr(reporter.read().span("request")["gen_ai.usage.input_tokens"]) == "301"


def test_a_cache_from_an_earlier_turn_counts_as_cached(reporter):
    model, cache = tiny_model(), DynamicCache()
    first = model.generate(**padded([5]), max_new_tokens=3, past_key_values=cache)
    known = cache.get_seq_length()
    model.generate(torch.cat([first, first], dim=1), max_new_tokens=2, past_key_values=cache)
    second = by_row(reporter.read())[1]
    assert (second["gen_ai.usage.input_tokens"], second["gen_ai.usage.cache_read.input_tokens"]) == (16, known)


def test_an_encoder_decoder_counts_the_encoders_prompt_and_both_caches(reporter):
    model, _, _ = encoder_and_inputs("text")
    result = model.generate(**padded([7]), max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True)
    (cache,) = {each for each in result.values() if hasattr(each, "cross_attention_cache")}
    request = reporter.read().span("request")
    assert (request["gen_ai.usage.input_tokens"], request["gen_ai.usage.output_tokens"]) == (7, 4)
    assert request["request.device_bytes.peak"] == size_of(cache.self_attention_cache) + size_of(
        cache.cross_attention_cache
    )


def encoder_and_inputs(kind):
    if kind == "text":
        config = T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
        model = AutoModelForSeq2SeqLM.from_config(config).eval()
        return model, model.encoder, padded([7, 5])
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = small | {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4}
    config = LlavaConfig(vision_config=vision, text_config=small | {"vocab_size": 64}, image_token_index=63)
    model = LlavaForConditionalGeneration(config).eval()
    inputs = {"input_ids": torch.tensor([[63, 5, 6]] * 2), "pixel_values": torch.zeros(2, 3, 4, 4)}
    return model, model.model.vision_tower, inputs


@pytest.mark.parametrize(("kind", "tokens"), [("text", 14), ("image", 0)])
def test_an_encoders_pass_is_a_step_of_prefill(reporter, kind, tokens):
    (model, encoder, inputs), steps_before = encoder_and_inputs(kind), []
    encoder.register_forward_hook(lambda *_: steps_before.append(len(reporter.read().spans("step"))))
    model.generate(**inputs, max_new_tokens=3, min_new_tokens=3, do_sample=True, num_return_sequences=2)
    seen = reporter.read()
    first, *others = seen.spans("step")
    assert (first["batch.prefill_tokens"], len(others), steps_before) == (tokens, 3, [0])
    for request in by_row(seen):
        [prefill] = seen.children(request, "request.prefill")
        assert prefill.start <= first.start < first.end < prefill.end
        assert (request["gen_ai.usage.output_tokens"], request["gen_ai.request.max_tokens"]) == (3, 3)
    assert (len(by_row(seen)), seen.samples("inter_token_latency")) == (4, 4 * 2)


def test_a_failure_in_an_encoder_ends_its_requests(reporter):
    model, encoder, inputs = encoder_and_inputs("text")
    encoder.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.generate(**inputs, max_length=4)
    seen = reporter.read()
    assert [each["error.type"] for each in (*seen.spans("step"), *by_row(seen))] == ["ZeroDivisionError"] * 3
    assert seen.total("request.active") == 0


def test_threads_share_one_engine_and_keep_their_own_batches(reporter):
    model, together, running = tiny_model(), threading.Barrier(3, timeout=60), []

    class InStep:
        def put(self, tokens):
            if together.wait() == 0:
                running.append(
                    sum(point.value for point in reporter.read().points("request.active")) if tokens.ndim == 1 else None
                )
            together.wait()

        def end(self):
            pass

    model.generate(**padded([2]), max_new_tokens=1)
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            list(
                pool.map(
                    lambda rows: model.generate(**padded([4] * rows), max_new_tokens=5, streamer=InStep()), [1, 2, 3]
                )
            )
    seen = reporter.read()
    assert set(running) == {None, 6}
    assert {point.get("engine.index", 0) for point in seen.exports[-1]} == {0}
    assert sorted(step["step.number"] for step in seen.spans("step")) == list(range(1, 32))
    for request in seen.spans("request"):
        steps = [step for step in seen.spans("step") if request["request.id"] in step["request.ids"]]
        assert len(steps) == request["gen_ai.usage.output_tokens"]
        assert [request["request.first_step"], request["request.last_step"]] == [
            steps[0]["step.number"],
            steps[-1]["step.number"],
        ]
        assert len({id.rpartition("_")[0] for step in steps for id in step["request.ids"]}) == 1
    assert seen.samples("inter_token_latency") == 2 * 6 * 4
    assert seen.total("request.active") == seen.total("kv_cache.memory.usage") == 0


def test_a_failure_ends_its_step_and_requests_and_the_next_call_is_sound(reporter):
    model, countdown = tiny_model(), iter([1, 1, 0])
    handle = model.register_forward_hook(lambda *_: 1 / next(countdown) and None)
    with pytest.raises(ZeroDivisionError):
        model.generate(**padded([4, 4]), max_new_tokens=5)
    handle.remove()
    model.generate(**padded([4]), max_new_tokens=1)
    seen = reporter.read()
    assert [(each.get("error.type"), each["gen_ai.usage.output_tokens"]) for each in by_row(seen)] == [
        ("ZeroDivisionError", 2),
        ("ZeroDivisionError", 2),
        (None, 1),
    ]
    assert [step.get("error.type") for step in seen.spans("step")] == [None, None, "ZeroDivisionError", None]


def test_a_call_inside_warm_up_is_no_request(reporter):
    with otel_llm_inference.warmup():
        tiny_model().generate(**padded([4]), max_new_tokens=2)
    assert [span.name for span in reporter.read().all_spans if "step" in span.name or "request" in span.name] == []


def test_a_model_that_keeps_its_own_methods_can_be_copied(reporter):
    model = tiny_model()
    model.plain_generate = model.generate
    copy.deepcopy(model).plain_generate(**padded([4]), max_new_tokens=2)
    assert reporter.read().span("request")["gen_ai.usage.output_tokens"] == 2


def test_offloaded_layers_are_on_the_host():
    """A stand-in: `meta` tensors are the accelerator's, and cannot be moved, so the layer is made on the host."""
    cache = DynamicCache()
    for layer, device in enumerate(["meta", "cpu", "cpu"]):
        cache.update(*[torch.empty(1, 2, 5, 8, device=device)] * 2, layer)
    assert cache_bytes.measure(cache, "cuda") == (640, 1280)
    assert cache_bytes.measure(cache, "cpu") == (1920, None)


def test_an_accelerators_tensors_are_waited_for_on_another_thread():
    """A stand-in for a device tensor, and for its stream's event."""
    copied, results, done = threading.Event(), [], threading.Event()
    device = torch.device("cuda:3")
    tensor = SimpleNamespace(is_cpu=False, device=device, to=lambda device, non_blocking: torch.tensor([non_blocking]))
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=copied.wait))
    with patch("torch.accelerator.current_stream", lambda device: stream), patch("torch.cuda.set_device") as choose:
        sequences.when_on_host([tensor, None], lambda values: (results.append(values), done.set()))
        assert results == []
        copied.set()
        assert done.wait(60)
    choose.assert_called_once_with(device)
    assert results == [[[True], None]]


def test_an_accelerators_verdict_is_read_only_once_it_has_arrived():
    """A stand-in, as above."""
    stops, arrived = sequences.Stops(), threading.Event()
    verdict = SimpleNamespace(is_cpu=False, device="cuda", to=lambda device, non_blocking: torch.tensor([False, True]))
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=arrived.is_set))
    with patch("torch.accelerator.current_stream", lambda device: stream):
        stops.add(verdict)
    assert stops.so_far() == set()
    arrived.set()
    assert stops.so_far() == {1}
