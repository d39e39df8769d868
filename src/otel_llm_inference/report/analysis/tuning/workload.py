"""The part of a recording's load that is replayed, and that load made heavier or spread over replicas."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from msgspec.structs import replace

from otel_llm_inference.report.model.replayable import Replayable
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.tuning.inputs import Job

LIMITS = "queue.batch_slots", "queue.token_budget", "queue.kv_blocks"
_NO_QUEUE_SECONDS = 0.1
_MAX_LINKS = 64  # followed from a prompt, through the earlier ones that it shares with


def queued_at_limits(request: Request) -> float:
    return sum(request.parts.get(part, 0) for part in LIMITS)


def busiest(source: Replayable, size: int) -> tuple[list[Job], list[Request]]:
    """About so many jobs, with the requests of those that are measured.

    The jobs that were running when the stretch began, or arrived before it had drained, add their load unmeasured.
    """
    jobs, requests = source.scenario.jobs, source.requests
    inner = [at for at, each in enumerate(requests) if not each.is_at_edge]
    first, last, earlier = 0, len(jobs), range(0)
    if len(inner) > size + size // 2:
        clear = slice(inner[0], inner[-1] + 1)
        first, last = (clear.start + at for at in _densest(jobs[clear], requests[clear], size))
        # A window's first requests are the queue that it began with, however long that is.
        earlier = range(0 if first == clear.start else max(0, first - size // 2), first)
    start = next((at for at in earlier if requests[at].end > requests[first].start), first)
    drained = max(each.end for each in requests[first:last])
    stop = bisect_right(requests, drained, last, min(len(jobs), last + size // 2), key=lambda each: each.start)
    chosen = [
        replace(job, arrival=job.arrival - jobs[start].arrival, is_measured=job.is_measured and first <= at < last)
        for at, job in enumerate(
            subset(jobs, range(start, stop), [each.cached_tokens or 0 for each in requests]), start
        )
    ]
    return chosen, [request for job, request in zip(chosen, requests[start:stop], strict=True) if job.is_measured]


def _densest(jobs: Sequence[Job], requests: Sequence[Request], size: int) -> tuple[int, int]:
    """Where tokens arrived fastest. A replay starts with no queue, so this goes back to where there was none."""
    tokens = [0, *accumulate(each.prompt_tokens - each.shared_tokens + each.output_tokens for each in jobs)]

    def rate(at: int) -> float:
        return (tokens[at + size] - tokens[at]) / max(1e-6, jobs[at + size - 1].arrival - jobs[at].arrival)

    peak = max(range(len(jobs) - size + 1), key=rate)
    first = next((at for at in range(peak, 0, -1) if queued_at_limits(requests[at]) < _NO_QUEUE_SECONDS), 0)
    return first, first + size


def subset(jobs: Sequence[Job], chosen: range, cached: Sequence[int] | None = None) -> list[Job]:
    """These jobs alone. One that shared with a job that is left out shares what both have with an earlier one.

    `cached` is what each found in the cache, for prefixes that were there before the first that is chosen.
    """
    found: list[Job] = []
    heirs: dict[int, tuple[int, int]] = {}  # for a job that is left out, the most tokens of it that a chosen one has
    for at in chosen:
        other, tokens = jobs[at].shares_with, jobs[at].shared_tokens
        inherited = 0, -1
        for _ in range(_MAX_LINKS):
            if other < (chosen.start if cached else 0) or other in chosen:
                break
            held, heir = heirs.get(other, (0, -1))
            inherited = max(inherited, (min(tokens, held), heir))
            if tokens > held:
                heirs[other] = tokens, len(found)
            other, tokens = jobs[other].shares_with, min(tokens, jobs[other].shared_tokens)
        if other in chosen:
            other = chosen.index(other)
        else:
            other, tokens = -1, tokens if other < 0 else min(tokens, cached[at]) if cached else 0
        if inherited[0] > tokens:
            tokens, other = inherited
        found.append(replace(jobs[at], shares_with=other, shared_tokens=tokens))
    return found


def spread(jobs: Sequence[Job], load: float, replicas: int) -> list[Sequence[Job]]:
    """Each replica's jobs, dealt in turn, when they arrive `load` times as fast."""
    if load != 1:
        jobs = [replace(each, arrival=each.arrival / load) for each in jobs]
    if replicas == 1:
        return [jobs]
    return [subset(jobs, range(at, len(jobs), replicas)) for at in range(min(replicas, len(jobs)))]


def all_at_once(jobs: Sequence[Job], times: int) -> list[Job]:
    """So many copies of the jobs, all arriving at the start. A copy shares prefixes only within itself."""
    return [
        replace(job, arrival=0, shares_with=job.shares_with + copy * len(jobs) * (job.shares_with >= 0))
        for copy in range(times)
        for job in jobs
    ]
