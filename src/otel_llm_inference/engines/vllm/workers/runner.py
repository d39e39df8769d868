"""Warm-up phases inside a model runner. Plugins have these methods or not, so every hook is optional."""

from typing import Any

from otel_llm_inference.capture.worker import warmup
from otel_llm_inference.engines.vllm.workers import per_step
from otel_llm_inference.native import choose
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import Hot
from otel_llm_inference.schema import attr


def adopt(runner: Any) -> None:
    patcher.apply_to_class_of(runner, RUNNER_HOOKS)


def _dummy_run(call: Call) -> Around:
    above = warmup.open_task()
    if above is None:  # an idle data-parallel rank keeps step with the others in this way
        return
    tokens, inside = call["num_tokens"], above.attributes.get(attr.PHASE)
    if inside is None or (inside == "capture" and attr.BATCH_TOKENS not in above.attributes):
        name = "capture" if inside else "decode" if call.get("uniform_decode") else "prefill"
        yield from warmup.around(call, name, None, tokens)
    else:
        warmup.note_batch(above, None, tokens)


def _sampler(call: Call) -> Around:
    rows = call.first if isinstance(call.first, int) else call.first.shape[0]
    yield from warmup.around(call, "sampler", rows, rows)


def _capture(call: Call) -> Around:
    yield from warmup.around(call, "capture", None, None)


def _batch_chosen(call: Call) -> None:
    if task := warmup.open_task():
        warmup.note_batch(task, call["num_reqs"], call["num_tokens"])


_BATCH = ("num_reqs", "num_tokens")
RUNNER_HOOKS = [
    Hook("vllm.runner.dummy_run", "_dummy_run", _dummy_run, ("num_tokens",), optional=True),
    Hook("vllm.runner.sampler", "_dummy_sampler_run", _sampler, optional=True),
    Hook("vllm.runner.capture", "capture_model", _capture, optional=True),
    Hook(
        "vllm.runner.execute", "execute_model", Hot(choose(per_step.warm_batch), per_step.batch_warmed), optional=True
    ),
    Hook("vllm.runner.batch", "_determine_batch_execution_and_padding", _batch_chosen, _BATCH, optional=True),
]
