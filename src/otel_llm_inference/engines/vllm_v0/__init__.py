"""vLLM's V0 engine, 0.6 to 0.9, on which accelerator forks still run. It swaps whole requests to the CPU."""

from otel_llm_inference.engines.vllm_v0 import front_end, scheduler, start, worker

HOOKS = [*start.HOOKS, *front_end.HOOKS, *scheduler.HOOKS, *worker.HOOKS]
