"""The V1 engine that shipped beside V0 until 0.10 is not instrumented. Say so once, if one is started."""

from functools import cache

from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.log import logger
from otel_llm_inference.patching.hook import Call, Hook


@cache
def _warn() -> None:
    logger.warning(
        "The V1 engine of vLLM %s is not supported, so only torch's compiles are reported. "
        "Set VLLM_USE_V1=0 for the V0 engine, or upgrade vLLM.",
        identity.version(),
    )


def _started(call: Call) -> None:
    _warn()


HOOKS = [
    Hook("vllm.early_v1.engine", "vllm.v1.engine.llm_engine:LLMEngine.__init__", _started, optional=True),
    Hook("vllm.early_v1.async_engine", "vllm.v1.engine.async_llm:AsyncLLM.__init__", _started, optional=True),
]
