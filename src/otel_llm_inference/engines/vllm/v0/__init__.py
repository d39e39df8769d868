"""vLLM's V0 engine, 0.6 to 0.9, on which accelerator forks still run. It swaps whole requests to the CPU."""

import functools  # To import `cache` from it would hide the submodule of that name.

from otel_llm_inference.engines.vllm.identity import version
from otel_llm_inference.engines.vllm.v0 import front_end, scheduler, start, worker
from otel_llm_inference.log import logger
from otel_llm_inference.patching.hook import Call, Hook

HOOKS = [*start.HOOKS, *front_end.HOOKS, *scheduler.HOOKS, *worker.HOOKS]


@functools.cache
def _warn_of_early_v1() -> None:
    logger.warning(
        "The V1 engine of vLLM %s is not supported, so only torch's compiles are reported. "
        "Set VLLM_USE_V1=0 for the V0 engine, or upgrade vLLM.",
        version(),
    )


def _early_v1_started(call: Call) -> None:
    _warn_of_early_v1()


# The V1 engine that shipped beside V0 until 0.10 is not instrumented, so one that is started gets a warning.
EARLY_V1_HOOKS = [
    Hook("vllm.early_v1.engine", "vllm.v1.engine.llm_engine:LLMEngine.__init__", _early_v1_started, optional=True),
    Hook("vllm.early_v1.async_engine", "vllm.v1.engine.async_llm:AsyncLLM.__init__", _early_v1_started, optional=True),
]
