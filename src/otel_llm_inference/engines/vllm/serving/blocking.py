"""The offline `LLM`, whose calls block, where a program has put it behind a web server."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from otel_llm_inference.capture.server import blocking
from otel_llm_inference.patching.hook import Around, Call, Hook


def _run(call: Call, engine_of: Callable[[Any], str | None]) -> Around:
    began = time.monotonic_ns()
    yield
    if call.error is None and len(call.result) == 1 and (engine := engine_of(call.instance.llm_engine)):
        blocking.returned(engine, began)


def hook(name: str, engine_of: Callable[[Any], str | None]) -> Hook:
    """`generate`, `chat` and the pooling methods all wait in this one. `engine_of` is given the `LLMEngine`."""
    return Hook(name, "vllm.entrypoints.llm:LLM._run_engine", partial(_run, engine_of=engine_of))
