"""SGLang. Each rank is a process with a scheduler and a model, and the process that launched them is the front end."""

from otel_llm_inference.engines.sglang import front_end, graphs, lockstep, scheduler, start

HOOKS = [*start.HOOKS, *graphs.HOOKS, *scheduler.HOOKS, *lockstep.HOOKS, *front_end.HOOKS]
