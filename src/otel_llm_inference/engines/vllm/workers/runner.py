"""Warm-up phases inside a model runner. Plugins have these methods or not, so every hook is optional."""

from typing import Any

from otel_llm_inference.capture.worker import warmup
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import Hot
from otel_llm_inference.schema import attr, span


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


def _execute(runner: Any, output: Any) -> tuple[Call, Around] | None:
    """The newer runner warms up by executing made-up scheduler outputs."""
    above = warmup.open_task()
    if above is None or not getattr(output, "total_num_scheduled_tokens", 0):
        return None
    batch = len(output.num_scheduled_tokens), output.total_num_scheduled_tokens
    if above.name != span.WARMUP:
        warmup.note_batch(above, *batch)
        return None
    outcome = Call(runner, (), {}, {})
    next(phase := warmup.around(outcome, "prefill" if output.scheduled_new_reqs else "decode", *batch))
    return outcome, phase


def _executed(begun: tuple[Call, Around], runner: Any, output: Any, result: Any, error: BaseException | None) -> None:
    outcome, phase = begun
    outcome.error = error
    try:
        next(phase, None)
    finally:
        outcome.error = None  # else a cycle through the traceback would keep the engine's tensors alive


def _batch_chosen(call: Call) -> None:
    if task := warmup.open_task():
        warmup.note_batch(task, call["num_reqs"], call["num_tokens"])


_BATCH = ("num_reqs", "num_tokens")
RUNNER_HOOKS = [
    Hook("vllm.runner.dummy_run", "_dummy_run", _dummy_run, ("num_tokens",), optional=True),
    Hook("vllm.runner.sampler", "_dummy_sampler_run", _sampler, optional=True),
    Hook("vllm.runner.capture", "capture_model", _capture, optional=True),
    Hook("vllm.runner.execute", "execute_model", Hot(_execute, _executed), optional=True),
    Hook("vllm.runner.batch", "_determine_batch_execution_and_padding", _batch_chosen, _BATCH, optional=True),
]
