"""`model.generate()`. The hooks are on its loop: one on `forward` would end up inside what torch compiles."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from otel_llm_inference.capture import place
from otel_llm_inference.capture.server import blocking
from otel_llm_inference.engines.transformers import callers
from otel_llm_inference.engines.transformers.callers import Caller
from otel_llm_inference.engines.transformers.generation import Generation
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook


class _Invocation:
    """One call of `generate()`, and its batch while that runs."""

    def __init__(self, caller: Caller | None, options: Mapping[str, Any]) -> None:
        self.options = options
        self.caller = caller  # none if the call is part of something else, and so no request
        self.generation: Generation | None = None
        self.engine_of_lone_prompt: str | None = None  # once that has been answered


_invocation: ContextVar[_Invocation | None] = ContextVar("otel_llm_inference.transformers.generate", default=None)


def _generate(call: Call) -> Around:
    """A call inside warm-up, another engine's step or another call, as a draft model's is, belongs to that."""
    here, outer = place.here(), _invocation.get()
    is_part = here.task is not None or here.step is not None or (outer is not None and outer.generation is not None)
    token = _invocation.set(invocation := _Invocation(None if is_part else callers.current(), call.kwargs))
    if is_part:
        yield
    else:
        yield from blocking.watch(lambda: invocation.engine_of_lone_prompt)
    _invocation.reset(token)
    if invocation.generation is not None:  # it failed in its encoder, or before its first token's pass
        invocation.generation.end(None, call.error)


def _begin(invocation: _Invocation, caller: Caller, model: Any) -> Generation:
    generation = invocation.generation = Generation(model, caller)
    if caller.announced_as is not None:
        callers.from_server.set(None)  # any further call for the same request is a request of its own
    return generation


def _runs_encoder(model: Any, arguments: Mapping[str, Any]) -> bool:
    if model.config.is_encoder_decoder:
        return arguments.get("encoder_outputs") is None
    # With an earlier turn's cache, a request's cached tokens are not known until its prompt's pass.
    has_images = any(name.startswith("pixel_values") and each is not None for name, each in arguments.items())
    return has_images and arguments.get("past_key_values") is None and model._supports_mm_encoder_outputs()


def _encode(call: Call) -> Around:
    invocation, model, arguments = _invocation.get(), call.instance, call["model_kwargs"]
    if invocation is None or invocation.caller is None or invocation.generation is not None:
        return
    if invocation.options.get("custom_generate") is not None or not _runs_encoder(model, arguments):
        return
    inputs, config = call["inputs_tensor"], call["generation_config"]
    is_text = model.config.is_encoder_decoder and call["model_input_name"] in ("input_ids", "inputs_embeds")
    max_tokens = config.max_new_tokens
    if max_tokens is None and (length := invocation.options.get("max_length")):
        prompt = arguments.get("decoder_input_ids") if model.config.is_encoder_decoder else inputs
        max_tokens = length - (1 if prompt is None else prompt.shape[1])
    generation = _begin(invocation, invocation.caller, model)
    generation.encode(len(inputs), inputs.shape[1] if is_text else 0, config.num_return_sequences, max_tokens)
    yield
    generation.encoded(call.error)


def _decode(call: Call, has_beams: bool) -> Around:
    invocation = _invocation.get()
    if invocation is None or invocation.caller is None or _running():
        return
    _follow_own_inputs(call.instance)
    generation = invocation.generation or _begin(invocation, invocation.caller, call.instance)
    generation.decode(call, has_beams)
    yield
    invocation.generation = None
    generation.end(call.result, call.error)
    invocation.engine_of_lone_prompt = generation.engine_of_lone_prompt


def _running() -> Generation | None:
    invocation = _invocation.get()
    generation = None if invocation is None else invocation.generation
    return generation if generation and generation.is_decoding else None


def _prepare_inputs(call: Call) -> Around:
    if (generation := _running()) and call.instance is generation.model:
        before, began = generation.passes, time.monotonic_ns()
        yield
        if call.error is None and generation.passes == before:
            generation.inputs_ready(call.result, began)


def _follow_own_inputs(model: object) -> None:
    """Some models, and much remote code, prepare their inputs without calling the mixin."""
    owner, *overridden = (each for each in type(model).__mro__ if _OWN_INPUTS.target in vars(each))
    if overridden:
        patcher.apply_to_class(owner, [_OWN_INPUTS])


def _check_criteria(call: Call) -> Around:
    if (generation := _running()) and call.instance is generation.criteria:
        yield
        if call.error is None:
            generation.criteria_checked(call["input_ids"], call.result)


def _next_turn(call: Call) -> Around:
    """Some releases read the last verdict only in this call."""
    if generation := _running():
        yield
        generation.turn_ended()


_MIXIN = "transformers.generation.utils:GenerationMixin"
_OWN_INPUTS = Hook("transformers.generate.inputs", "prepare_inputs_for_generation", _prepare_inputs, traced=True)
_NEEDS = ("input_ids", "stopping_criteria", "generation_config")
HOOKS = [
    Hook("transformers.generate", f"{_MIXIN}.generate", _generate),
    Hook(
        "transformers.generate.encoder",
        f"{_MIXIN}._maybe_prepare_encoder_kwargs_for_generation",
        _encode,
        ("inputs_tensor", "model_kwargs", "model_input_name", "generation_config"),
    ),
    Hook("transformers.generate.sample", f"{_MIXIN}._sample", partial(_decode, has_beams=False), _NEEDS),
    Hook("transformers.generate.beams", f"{_MIXIN}._beam_search", partial(_decode, has_beams=True), _NEEDS),
    Hook("transformers.generate.assisted", f"{_MIXIN}._assisted_decoding", partial(_decode, has_beams=False), _NEEDS),
    Hook("transformers.generate.inputs", f"{_MIXIN}.prepare_inputs_for_generation", _prepare_inputs),
    Hook("transformers.generate.turn", f"{_MIXIN}._has_unfinished_sequences", _next_turn),
    Hook(
        "transformers.generate.stop",
        "transformers.generation.stopping_criteria:StoppingCriteriaList.__call__",
        _check_criteria,
        ("input_ids",),
    ),
]
HOOKS = [replace(hook, traced=True) for hook in HOOKS]
