"""Warm-up phases inside a V0 model runner. Each device has its own runner, so every hook is optional."""

from otel_llm_inference.capture import warmup
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import span


def _dummy_run(call: Call) -> Around:
    batch, above = (call.get("max_num_seqs", 1), call["max_num_batched_tokens"]), warmup.open_task()
    if above is not None and above.name == span.WARMUP_PHASE:
        warmup.note_batch(above, *batch)
    else:
        yield from warmup.around(call, "prefill", *batch)


def _capture_all(call: Call) -> Around:
    yield from warmup.around(call, "capture", None, None)


def _capture_one(call: Call) -> Around:
    size = call["input_ids"].shape[0]
    yield from warmup.around(call, "capture", size, size)


RUNNER_HOOKS = [
    Hook("vllm.v0.runner.dummy_run", "_dummy_run", _dummy_run, ("max_num_batched_tokens",), optional=True),
    Hook("vllm.v0.runner.capture", "capture_model", _capture_all, optional=True),
]
HOOKS = [
    Hook(
        "vllm.v0.runner.capture_batch",
        "vllm.worker.model_runner:CUDAGraphRunner.capture",
        _capture_one,
        ("input_ids",),
        optional=True,
    )
]
