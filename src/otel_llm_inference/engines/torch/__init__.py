"""torch: its compilers, whichever engine uses them."""

from otel_llm_inference.engines.torch import compile, cuda_graphs, graphs, parts

HOOKS = [*compile.HOOKS, *graphs.HOOKS, *parts.HOOKS, *cuda_graphs.HOOKS]
