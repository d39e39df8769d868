"""What a worker's result says besides its tokens: the drafts that were accepted, and NaNs in the logits.

Only an engine that speculates, or that counts NaNs, gets these hooks. They run before the scheduler takes the result
up, since it cuts a request's tokens off at its end, and its own counters include what is cut. The extension has a twin
of each reader.
"""

import sys
from typing import Any

from otel_llm_inference import native
from otel_llm_inference.engines.vllm.core.per_step import watch_of, watches
from otel_llm_inference.engines.vllm.core.watch import Watch
from otel_llm_inference.journal.events import DraftsVerified, LogitsCorrupted
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.hot import Hot


def _is_taken(request: Any) -> bool:
    """The scheduler drops a result if its request has ended meanwhile, or has been started again."""
    if request is None or request.is_finished():
        return False
    return not (getattr(request, "drop_stale_output", False) and request.num_stale_output_tokens)


def count_drafts(scheduler: Any, arguments: tuple[Any, Any]) -> None:
    step, result = arguments
    if not (drafts := step.scheduled_spec_decode_tokens):
        return
    watch, reported = watch_of(scheduler), getattr(result, "num_drafted_tokens_per_req", None)
    all_drafted = all_accepted = 0
    for at, (id, tokens) in enumerate(zip(result.req_ids, result.sampled_token_ids or (), strict=False)):
        if len(tokens) and drafts.get(id) and _is_taken(scheduler.requests.get(id)):
            drafted, accepted = len(drafts[id]) if reported is None else int(reported[at]), len(tokens) - 1
            before = watch.draft_counts.get(id, (0, 0))
            watch.draft_counts[id] = before[0] + drafted, before[1] + accepted
            all_drafted, all_accepted = all_drafted + drafted, all_accepted + accepted
    if all_drafted:
        watch.unwritten.append(DraftsVerified(watch.engine, all_drafted, all_accepted))


def find_nans(scheduler: Any, arguments: tuple[Any, Any]) -> None:
    result = arguments[1]
    if not (nans := result.num_nans_in_logits) or not any(nans.values()):
        return
    found = {}
    for id, tokens in zip(result.req_ids, result.sampled_token_ids or (), strict=False):
        # The logits of a prefill's earlier chunks are not used. The request still has its count of the step before.
        is_used = nans.get(id) and len(tokens) and _is_taken(request := scheduler.requests.get(id))
        if is_used and not (request.num_nans_in_logits and request.num_output_tokens):
            found[id] = int(nans[id])
    if found:
        watch = watch_of(scheduler)
        watch.unwritten.append(LogitsCorrupted(watch.engine, watch.completed_steps + 1, found))


def counts_nans() -> bool:
    return bool(getattr(sys.modules.get("vllm.envs"), "VLLM_COMPUTE_NANS_IN_LOGITS", False))


def hooks_for(scheduler: Any) -> list[Hook]:
    # A diffusion model passes its canvas as drafts, and samples no token beside them.
    speculates = getattr(scheduler, "num_spec_tokens", 0) and getattr(scheduler, "num_sampled_tokens_per_step", 1)
    return [hook for hook, is_wanted in zip(HOOKS, (speculates, counts_nans()), strict=True) if is_wanted]


HOOKS = [
    Hook("vllm.scheduler.drafts", "update_from_output", Hot(native.choose(count_drafts), takes_pair=True)),
    Hook("vllm.scheduler.nans", "update_from_output", Hot(native.choose(find_nans), takes_pair=True)),
]

if native.extension is not None:
    native.extension.bind_results(Watch, watches, DraftsVerified.__struct_config__.tag, (count_drafts, find_nans))
