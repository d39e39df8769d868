"""The offline `LLM`, whose calls block, where a program has put it behind a web server."""

from collections.abc import Callable
from functools import partial
from typing import Any

from otel_llm_inference.capture.server import blocking
from otel_llm_inference.patching.hook import Around, Call, Hook


def _run(call: Call, engine_of: Callable[[Any], str | None]) -> Around:
    return blocking.watch(lambda: engine_of(call.instance.llm_engine) if len(call.result or ()) == 1 else None)


def hook(name: str, engine_of: Callable[[Any], str | None]) -> Hook:
    """`generate`, `chat` and the pooling methods all wait in this one. `engine_of` is given the `LLMEngine`."""
    return Hook(name, "vllm.entrypoints.llm:LLM._run_engine", partial(_run, engine_of=engine_of))
