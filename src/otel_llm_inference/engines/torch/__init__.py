"""torch: its compilers, whichever engine uses them."""

from otel_llm_inference.engines.torch import compile, graphs, parts

HOOKS = [*compile.HOOKS, *graphs.HOOKS, *parts.HOOKS]
