"""Prompt tokens that were computed again although an earlier request had them."""

import math

from otel_llm_inference.report.analysis.finding import Finding, Severity
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.figures.prefix_cache import PrefixCache
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import counted, duration, share
from otel_llm_inference.schema import attr, span

MIN_TOKENS = 2000
NOTE_SHARE, WARNING_SHARE = 0.05, 0.15  # of prompt tokens
MIN_GAIN = 0.02
ENOUGH = 0.8  # of what the largest pool would gain
_LOST_TO = {
    "evicted": "eviction",
    "in_flight": "prompts that another request was still computing",
    "reset": "resets of the cache",
}
_ADVICE = {
    "in_flight": "More memory would not help. Send the first request with a shared prompt ahead of the others.",
    "reset": "More memory would not help. Reset the cache, or put the engine to sleep, less often.",
}


def points(fraction: float) -> str:
    return counted(round(fraction * 100), "point")


def prefix_misses(recorded: Recorded) -> Finding | None:
    if (found := recorded.prefix_cache) is None:
        return None
    cause = max(_LOST_TO, key=lambda each: found.misses.get(each, 0))
    lost = found.misses.get(cause, 0)
    if lost < max(MIN_TOKENS, NOTE_SHARE * found.input_tokens):
        return None
    summary = f"The prefix cache's hit rate was {found.hit_rate:.0%}; {points(lost / found.input_tokens)}"
    summary += f" were lost to {_LOST_TO[cause]}."
    evidence = [
        f"{lost:,} of {counted(found.input_tokens, 'prompt token')} had been seen before, and were computed again."
    ]
    if cause == "evicted" and found.mean_idle_seconds is not None:
        evidence.append(f"A block was evicted after {duration(found.mean_idle_seconds)} unused, on average.")
    if cause == "evicted" and found.projected_hits:
        evidence.append(f"GPU hit rate by size of pool: {curve(found)}.")
    severity: Severity = "warning" if lost >= WARNING_SHARE * found.input_tokens and cause == "evicted" else "note"
    seconds = recorded.traffic.seconds_by_part.get("prefill", 0) * lost / sum(found.misses.values())
    advice = _ADVICE.get(cause) or _more_memory(recorded, found)
    part = "prefill" if cause == "evicted" else None
    return Finding("prefix-cache", severity, summary, evidence, advice, lost, seconds or None, None, seconds, part)


def curve(found: PrefixCache) -> str:
    return ", ".join(
        f"{each}{'x' * (each != 'unlimited')} {found.projected(each):.0%}" for each in found.projected_hits
    )


def _more_memory(recorded: Recorded, found: PrefixCache) -> str:
    if not found.projected_hits:
        return f"{Flags(recorded).more_cache()}."
    gains = {each: found.projected(each) - found.hit_rate for each in ("2", "4", "8", "unlimited")}
    pool, offload = _pool_bytes(recorded), Flags(recorded).offload()
    most = f"{found.projected('unlimited'):.0%}"
    if gains["unlimited"] < MIN_GAIN:
        return "More memory would not help: even an unlimited pool would have missed these."
    if gains["8"] < MIN_GAIN:
        store = f"CPU offload of well over {in_gib(8 * pool)}{offload}, or " if pool and offload else ""
        return (
            f"It would take over 8 times the pool to gain anything, up to {most}. "
            f"Use {store}an external KV store, or route requests to replicas by prefix."
        )
    factor = next(each for each, gain in gains.items() if gain >= ENOUGH * gains["8"])
    # A CPU tier has a copy of what is on the GPU, so it must be as large as the whole.
    instead = f", or {in_gib(pool * int(factor))} of CPU offload in all{offload}," if pool and offload else ""
    then, saved = found.projected(factor), share(gains[factor], 1 - found.hit_rate)
    advice = f"{factor} times the pool{instead} would give {then:.0%} and save about {saved} of prefill time."
    return advice + f" Far more would give up to {most}." * (gains[factor] < gains["unlimited"] / 2)


def in_gib(bytes: int) -> str:
    """In the unit of vLLM's flag, and rounded up, so that the number can be given to it as it is."""
    return f"{math.ceil(bytes * 10 / 2**30) / 10:.1f} GiB"


def _pool_bytes(recorded: Recorded) -> int | None:
    """Of one engine's GPU pool, over all its ranks."""
    layouts = recorded.spans(span.KV_CACHE_INIT)
    ranks = {
        each.attributes.integer(attr.RANK): each.attributes.integer(attr.KV_BYTES) or 0
        for each in layouts
        if each.engine == layouts[-1].engine
    }
    return sum(ranks.values()) or None
