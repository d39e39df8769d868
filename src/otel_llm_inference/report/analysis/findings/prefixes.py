"""Prompt tokens that were computed again although an earlier request had them."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from otel_llm_inference.report.analysis import cache_misses
from otel_llm_inference.report.analysis.finding import Finding, Severity, examples
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.figures.prefix_cache import PrefixCache
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import counted, duration, share
from otel_llm_inference.schema import attr, span

MIN_TOKENS = 2000
NOTE_SHARE, WARNING_SHARE = 0.05, 0.15  # of prompt tokens
MIN_GAIN = 0.02
ENOUGH = 0.8  # of what the largest pool would gain
_LOST_TO = {
    "evicted": "eviction",
    "diverged": "prompts that differ early from an earlier one, and then repeat it",
    "other_engine": "requests whose prefix was cached on another engine or data-parallel rank",
    "large_block": "shared prefixes that did not fill a block",
    "state_not_kept": "prefixes at whose end no Mamba state was kept",
    "window_not_kept": "prefixes at whose end the sliding window was not kept",
    "in_flight": "prompts that another request was still computing",
    "reset": "resets of the cache",
}
_ONLY_NOTED = "in_flight", "reset"
_WITH_FIX = {"diverged": "With the changing part at the end", "other_engine": "With sticky routing"}


def points(fraction: float) -> str:
    return counted(round(fraction * 100), "percentage point")


def prefix_misses(recorded: Recorded) -> Finding | None:
    if (found := recorded.prefix_cache) is None:
        return None
    least = max(MIN_TOKENS, NOTE_SHARE * found.input_tokens)
    causes = [each for each in _LOST_TO if found.misses.get(each, 0) >= least and not _is_first_use(recorded, each)]
    if not causes:
        return None
    cause, *others = sorted(causes, key=lambda each: -found.misses[each])
    lost = found.misses[cause]
    summary = f"The prefix cache's hit rate was {found.hit_rate:.0%}; {points(lost / found.input_tokens)}"
    summary += f" were lost to {_LOST_TO[cause]}."
    evidence = [
        f"{lost:,} of {counted(found.input_tokens, 'prompt token')} had been seen before, and were computed again.",
        *_evidence(recorded, found, cause),
        *(f"Another {points(found.misses[each] / found.input_tokens)} went to {_LOST_TO[each]}." for each in others),
    ]
    # A prompt that changes once, as its date does at midnight, rules only a quiet server's figures.
    is_passing = cause in _ONLY_NOTED or (cause == "diverged" and _is_once_for_each_engine(recorded, found, cause))
    is_grave = lost >= WARNING_SHARE * found.input_tokens and not is_passing
    severity: Severity = "warning" if is_grave else "note"
    seconds = recorded.traffic.seconds_by_part.get("prefill", 0) * lost / sum(found.misses.values())
    advice, part = advice_for(recorded, cause), "prefill" if cause == "evicted" else None
    return Finding("prefix-cache", severity, summary, evidence, advice, lost, seconds or None, None, seconds, part)


def advice_for(recorded: Recorded, cause: str) -> str:
    found = recorded.prefix_cache
    if cause == "evicted" and found is not None and found.projected_hits:
        return _more_memory(recorded, found)
    return cache_misses.remedy(recorded, cause)


def _victims(recorded: Recorded, cause: str) -> list[Request]:
    """The traced requests that missed for this cause, those that missed most first."""
    missing = [each for each in recorded.requests if each.reuse.misses.get(cause, 0) >= cache_misses.MIN_TOKENS]
    return sorted(missing, key=lambda each: -each.reuse.misses[cause])


def _is_first_use(recorded: Recorded, cause: str) -> bool:
    """Each rank computes a shared system prompt once, and a hybrid model twice. Only a short run is ruled by that."""
    if cause not in ("other_engine", "state_not_kept", "window_not_kept") or not (found := recorded.prefix_cache):
        return False
    return _is_once_for_each_engine(recorded, found, cause)


def _is_once_for_each_engine(recorded: Recorded, found: PrefixCache, cause: str) -> bool:
    victims = _victims(recorded, cause)
    are_all_traced = sum(each.reuse.misses[cause] for each in victims) > found.misses[cause] / 2
    return are_all_traced and len(victims) <= found.engines


def _evidence(recorded: Recorded, found: PrefixCache, cause: str) -> Iterator[str]:
    victims = _victims(recorded, cause)
    if cause == "evicted" and found.mean_idle_seconds is not None:
        yield f"A block was evicted after {duration(found.mean_idle_seconds)} unused, on average."
    if cause == "evicted" and found.projected_hits:
        yield f"Predicted hit rate by size of the KV cache: {curve(found)}."
    if cause == "large_block" and (size := cache_misses.block_size(recorded)):
        yield f"A block has {size:,} tokens, and a hit is a whole number of blocks."
    if cause == "diverged" and victims:
        # The one that stands for the most tokens, so that a single early difference does not speak for all.
        by_place = sorted(victims, key=lambda each: each.reuse.diverged_at or 0)
        totals = [*accumulate(each.reuse.misses[cause] for each in by_place)]
        typical = by_place[bisect_left(totals, totals[-1] / 2)]
        yield (
            f"They typically differ at about token {typical.reuse.diverged_at or 0:,}, "
            f"as {typical.id} does from {typical.reuse.diverged_from}."
        )
    if cause in _WITH_FIX:
        then, saved = found.hit_rate_without(cause), share(found.misses[cause], sum(found.misses.values()))
        yield f"{_WITH_FIX[cause]} the hit rate would be about {then:.0%}, which saves {saved} of the tokens prefilled."
    if turns := [each for each in victims if each.reuse.previous_turn]:
        sessions = counted(len({each.session for each in turns}), "session")
        yield f"It happened to {counted(len(turns), 'later turn')} of {sessions}, such as {turns[0].session}."
    if cause != "diverged":
        yield from examples(victims)


def curve(found: PrefixCache) -> str:
    sizes = {"1": "at this size", "unlimited": "with no limit"}
    return ", ".join(f"{found.projected(each):.0%} {sizes.get(each, f'at {each}x')}" for each in found.projected_hits)


def _more_memory(recorded: Recorded, found: PrefixCache) -> str:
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
    advice = f"{factor} times the pool{instead} would give a predicted hit rate of {then:.0%}, and save about {saved}"
    advice += " of prefill time."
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
