"""vLLM. The hooks sit on what all workers share, so a plugin that we have never seen is covered too."""

from otel_llm_inference.engines.vllm import front_end, scheduler, start, worker

HOOKS = [*start.HOOKS, *front_end.HOOKS, *scheduler.HOOKS, *worker.HOOKS]
