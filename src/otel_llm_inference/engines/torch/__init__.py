"""torch: its compilers, whichever engine uses them, and compiled modules where there is no engine."""

from typing import Any

from otel_llm_inference.engines.torch import compile, cuda_graphs, graphs, parts, steps
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.imports import when_imported

HOOKS = [*compile.HOOKS, *graphs.HOOKS, *parts.HOOKS, *cuda_graphs.HOOKS, *steps.HOOKS]


def hooks_for(package: Any) -> list[Hook]:
    # After a graph break, Dynamo would otherwise compile a hook's own frames.
    when_imported("torch._dynamo", "torch.skip", lambda dynamo: dynamo.trace_rules.add("otel_llm_inference"))
    return HOOKS
