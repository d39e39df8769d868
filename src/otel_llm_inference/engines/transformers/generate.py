"""`model.generate()`. The hooks are on its loop: one on `forward` would end up inside what torch compiles."""

import time
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from otel_llm_inference.capture import place
from otel_llm_inference.engines.transformers import callers
from otel_llm_inference.engines.transformers.callers import Caller
from otel_llm_inference.engines.transformers.generation import Generation
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook


class _Invocation:
    def __init__(self, caller: Caller | None) -> None:
        self.caller = caller  # none if the call is part of something else, and so no request
        self.generation: Generation | None = None


_invocation: ContextVar[_Invocation | None] = ContextVar("otel_llm_inference.transformers.generate", default=None)


def _generate(call: Call) -> Around:
    """A call inside warm-up, another engine's step or another call, as a draft model's is, belongs to that."""
    here, outer = place.here(), _invocation.get()
    is_part = here.task is not None or here.step is not None or (outer is not None and outer.generation is not None)
    token = _invocation.set(_Invocation(None if is_part else callers.current()))
    yield
    _invocation.reset(token)


def _decode(call: Call, has_beams: bool) -> Around:
    invocation = _invocation.get()
    if invocation is None or invocation.caller is None or invocation.generation is not None:
        return
    _follow_own_inputs(call.instance)
    generation = invocation.generation = Generation(call.instance, call, invocation.caller, has_beams)
    if invocation.caller.announced_as is not None:
        callers.from_server.set(None)  # any further call for the same request is a request of its own
    yield
    invocation.generation = None
    generation.end(call.result, call.error)


def _running() -> Generation | None:
    invocation = _invocation.get()
    return None if invocation is None else invocation.generation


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
