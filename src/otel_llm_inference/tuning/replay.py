"""Runs jobs through a model of an engine's scheduler, in virtual time."""

from collections.abc import Mapping

from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Replayed, Scenario
from otel_llm_inference.tuning.pace import Pace
from otel_llm_inference.tuning.scheduler import Scheduler
from otel_llm_inference.tuning.sglang_scheduler import SglangScheduler
from otel_llm_inference.tuning.vllm_scheduler import VllmScheduler

# For each engine, its own names of the settings that a replay follows, and the field of `Limits` that each sets.
# The units may differ: `disable_` is the field's opposite, and SGLang gives its pool in tokens.
MODELLED: Mapping[str, Mapping[str, str]] = {
    "vllm": {
        "max_num_seqs": "slots",
        "max_num_batched_tokens": "budget",
        "long_prefill_token_threshold": "chunk",
        "num_gpu_blocks_override": "blocks",
        "enable_prefix_caching": "caches_prefixes",
        "enable_chunked_prefill": "splits_prompts",
        "async_scheduling": "is_async",
        "scheduling_policy": "has_priorities",
    },
    "sglang": {
        "max_running_requests": "slots",
        "chunked_prefill_size": "budget",
        "max_total_tokens": "blocks",
        "disable_radix_cache": "caches_prefixes",
        "disable_overlap_schedule": "is_async",
    },
}
_SCHEDULERS: Mapping[str, type[Scheduler]] = {"vllm": VllmScheduler, "sglang": SglangScheduler}


def replay(scenario: Scenario) -> Replayed:
    """Raises ValueError, with a sentence for the user, if a job could never end under these limits."""
    limits = scenario.limits
    if limits.engine not in _SCHEDULERS:
        raise ValueError(f"There is no model of the scheduler of {limits.engine}.")
    if min(limits.slots, limits.budget, limits.blocks, limits.block_size) < 1 or limits.chunk < 0:
        raise ValueError("A scheduler needs at least one slot, one token in a step and one block.")
    if any(min(job.prompt_tokens, job.output_tokens) < 1 for job in scenario.jobs):
        raise ValueError("A request to replay needs a prompt and at least one output token.")
    pace = Pace(scenario.pace, scenario.jobs) if scenario.pace else None
    device = Device(scenario.cost, limits.graphs, limits.prefill_graphs, pace)
    return _SCHEDULERS[limits.engine](scenario, device).run()
