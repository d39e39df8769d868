"""The KV cache: preemptions, the largest holders, leaks, and KV that did not reach a decode node."""

import heapq
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.finding import MAX_LISTED, About, Finding, examples
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request, largest_first
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, listed, pool_size, share, shortened
from otel_llm_inference.schema import attr, span

LEAK_SECONDS = 5  # as for the span that announces one
_OUTSIZED = 2  # times the median peak
_FEW = 0.05  # of the holders, or else as many as are listed
_CROWDING = 1 / 3  # of the holders' block-seconds
_NOT_FOR_MEMORY = {
    "priority": "for a request of higher priority",
    "pause": "for a pause",
    "failed_load": "after a KV load failed",
}


def preemptions(recorded: Recorded) -> Finding | None:
    count = recorded.incidents.preemptions
    if not count:
        return None
    events, victims = recorded.spans(span.PREEMPTION), [each for each in recorded.requests if each.preemptions]
    hit, is_exact = recorded.incidents.preempted_requests
    longest = max((each.preempted_seconds or 0 for each in victims), default=0)
    summary = counted(count, "preemption")
    if hit:
        of_all = (
            f" of {recorded.request_count:,} requests" if recorded.request_count > hit else " request" + "s" * (hit > 1)
        )
        summary += f" paused {'at least ' * (not is_exact)}{hit:,}{of_all}"
    if longest and recorded.census.is_all_traced:
        summary += f" for {'up to ' * (hit > 1)}{duration(longest)}"
    elif longest:
        summary += f", those traced for up to {duration(longest)}"
    if recomputed := recorded.incidents.recomputed_tokens:
        computed = recorded.metered.computed_tokens
        summary += f", and {counted(recomputed, 'token')} had to be computed again"
        summary += f" ({share(recomputed, computed)} of all tokens computed)" if computed >= recomputed else ""
    evidence, advice = list(_preemption_evidence(recorded, events, victims)), remedies.remedy(recorded, "preempted")
    waiting = recorded.traffic.preempted_seconds
    return Finding(
        "preemption", "warning", f"{summary}.", evidence, advice, count, longest or None, None, waiting, "preempted"
    )


def _preemption_evidence(recorded: Recorded, events: list[Span], victims: list[Request]) -> Iterator[str]:
    if events:
        first = events[0].attributes
        line = f"The first, in step {first.integer(attr.STEP_NUMBER) or 0:,}"
        line += f", took {counted(first.integer(attr.BLOCKS_RELEASED) or 0, 'block')}"
        line += f" from {shortened(first.text(attr.REQUEST_ID) or 'a request')}"
        if (engine := recorded.engines.get(events[0].engine)) and engine.device_blocks:
            line += f"; the pool has {pool_size(engine.device_blocks, engine.block_size, engine.reserved_blocks)}"
        yield About(f"{line}.", events[0])
    modes = recorded.incidents.preemptions_by_mode
    causes = recorded.preemption_causes
    if others := [f"{causes[cause]:,} {words}" for cause, words in _NOT_FOR_MEMORY.items() if causes[cause]]:
        yield f"Not for lack of memory: {listed(others)}."
    if swaps := modes.get("swap"):
        dropped = f"; {modes['recompute']:,} dropped them" if modes.get("recompute") else ""
        yield f"{swaps:,} swapped the request's blocks to the CPU, which loses no work{dropped}."
    most = max(victims, key=lambda each: each.preemptions or 0, default=None)
    if most and (most.preemptions or 0) > 1:
        yield About(f"{shortened(most.id)} was preempted {most.preemptions:,} times.", most)


def large_holders(recorded: Recorded) -> Finding | None:
    """A few outsized requests that held much of the cache when blocks ran out, or one that held half of the pool."""
    holders = [each for each in recorded.requests if each.device_blocks_peak]
    others = recorded.preemption_causes.total() - recorded.preemption_causes["memory"]
    if is_short := bool(
        recorded.incidents.preemptions > others or recorded.traffic.seconds_by_part.get("queue.kv_blocks")
    ):
        holders = _there_when_short(recorded, holders)
    if len(holders) < 2:
        return None
    median = statistics.median_low(map(_unshared, holders))
    outsized = [each for each in holders if _unshared(each) >= _OUTSIZED * median]
    if not (largest := heapq.nsmallest(MAX_LISTED, outsized, key=largest_first)):
        return None
    peak, engine = largest[0].device_blocks_peak or 0, recorded.engines.get(largest[0].engine)
    pool = engine.device_blocks if engine else None
    few = heapq.nlargest(max(MAX_LISTED, int(len(holders) * _FEW)), map(_unshared_block_seconds, outsized))
    held = sum(map(_unshared_block_seconds, holders))
    is_crowding = is_short and peak >= (pool or 0) / 10 and sum(few) >= _CROWDING * held > 0
    if not (is_crowding or (pool and peak >= pool / 2)):
        return None
    of_pool = f" ({share(peak, pool)} of the pool)" if pool else ""
    traced = "" if recorded.census.is_all_traced else " traced"
    unshared = ", not counting shared ones" * any(each.shared_blocks_peak for each in holders)
    summary = f"The largest{traced} cache holder{' when blocks ran out' * is_short}, {shortened(largest[0].id)},"
    summary += f" peaked at {counted(peak, 'KV block')}{of_pool}; the{traced} median is {median:,}{unshared}."
    evidence = [_holding(each) for each in largest]
    if is_crowding:
        whose = f"{len(few):,} of the {len(holders):,}{traced} requests that were there then"
        evidence.append(f"{whose} held {share(sum(few), held)} of their block-seconds.")
    harm = "A few long requests crowd out the rest" if is_crowding else "Two such requests would fill the pool"
    advice = f"{harm}: cap prompt and output length, or serve them apart."
    return Finding("large-holder", "note", About(summary, largest[0]), evidence, advice, len(outsized))


def _unshared(request: Request) -> int:
    return max(1, (request.device_blocks_peak or 0) - (request.shared_blocks_peak or 0))


def _unshared_block_seconds(request: Request) -> float:
    return (request.block_seconds or 0) * _unshared(request) / (request.device_blocks_peak or 1)


def _there_when_short(recorded: Recorded, requests: list[Request]) -> list[Request]:
    blamed = {id for id, _, _ in remedies.culprits(recorded, remedies.FOR_BLOCKS)}
    moments = [each.start for each in recorded.spans(span.PREEMPTION)]
    moments += [phase.start for each in recorded.requests for phase in each.phases if phase.name == "preempted"]
    moments.sort()

    def was_holding(request: Request) -> bool:
        since = request.start + round((request.queued_seconds or 0) * 1e9)
        return bisect_left(moments, since) < bisect_right(moments, request.end)

    return [each for each in requests if each.id in blamed or was_holding(each)]


def _holding(request: Request) -> str:
    line = f"{shortened(request.id)}: {counted(request.device_blocks_peak or 0, 'block')}"
    if request.input_tokens is not None and request.output_tokens is not None:
        line += f" for {request.input_tokens:,} prompt and {request.output_tokens:,} output tokens"
    return About(
        f"{line}, {request.block_seconds:,.1f} block-seconds." if request.block_seconds else f"{line}.", request
    )


def leaks(recorded: Recorded) -> Finding | None:
    # The span that tells of the release ends later, so it replaces the first.
    retained = {
        (each.engine, each.attributes.text(attr.REQUEST_ID)): each for each in recorded.spans(span.KV_CACHE_RETAINED)
    }
    held = [each for each in retained.values() if each.attributes.get(attr.RETENTION_ENDED) is not True]
    owners = sorted(held or retained.values(), key=lambda each: -(each.attributes.integer(attr.KV_BLOCKS) or 0))
    if not owners:
        return _untraced_leak(recorded)
    blocks = [each.attributes.integer(attr.KV_BLOCKS) or 0 for each in owners]
    names = (
        f"{shortened(each.attributes.text(attr.REQUEST_ID) or '?', 40)} ({n:,})"
        for each, n in zip(owners, blocks, strict=True)
    )
    what = f"{counted(len(owners), 'finished request')} kept {counted(sum(blocks), 'KV block')}"
    evidence = [f"Owners, with their blocks: {listed(names, MAX_LISTED)}."]
    if not held:
        summary = f"{what} for up to {duration(max(each.seconds for each in owners))} before letting go."
        advice = "A KV connector holds blocks until their transfer ends: check that its peer keeps up."
        return Finding("leak", "warning", summary, evidence, advice, len(owners))
    if len(retained) > len(held):
        evidence.append(f"Another {len(retained) - len(held):,} released theirs late.")
    advice = "Look for a KV transfer that never completes, or an abort that skips freeing the request's blocks."
    return Finding("leak", "error", f"{what} and never released them.", evidence, advice, len(owners))


def _untraced_leak(recorded: Recorded) -> Finding | None:
    if (seconds := recorded.incidents.untraced_leak_seconds) <= LEAK_SECONDS:
        return None
    summary = f"A finished request kept its KV blocks for at least {duration(seconds)}."
    advice = "Include the traces in the report to see whose they are, and whether they were released."
    return Finding("leak", "warning", summary, ["Only the metrics show it."], advice, 1)


def expired_leases(recorded: Recorded) -> Finding | None:
    firsts = (each.prefill_half or each for each in recorded.requests)
    expired = list({each.id: each for each in firsts if each.was_unread}.values())
    if not (count := recorded.incidents.expired_leases):
        return None
    summary = f"The lease on the KV of {counted(count, 'prefill')} ran out before a decode node read it."
    if late := [each for each in recorded.requests if each.was_read_late]:
        evidence = [f"{counted(len(late), 'request')} read it later, so the output may be wrong.", *examples(late)]
        advice = "Raise kv_lease_duration in kv_connector_extra_config, or find what delays requests between nodes."
        return Finding("expired-lease", "error", summary, evidence, advice, count)
    return Finding("expired-lease", "warning", summary, examples(expired), remedies.FOR_LEASES, count)


def failed_transfers(recorded: Recorded) -> Finding | None:
    count, _, failed = recorded.census.setbacks("failed_transfer")
    if not count:
        return None
    tokens = counted(sum(each.recomputed_tokens or 0 for each in failed), "token")
    again = tokens if len(failed) == count else "most of each prompt"
    summary = f"The KV of {counted(count, 'request')} did not reach the decode node, which computed {again} again."
    advice = remedies.remedy(recorded, "queue.kv_transfer")
    return Finding("failed-transfer", "warning", summary, examples(failed), advice, count)
