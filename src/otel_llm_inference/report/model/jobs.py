"""Recorded requests as the jobs of a replay, and whether their clients waited for answers."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median

from otel_llm_inference.report.model import shared_prefixes
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.tuning.inputs import Job

CLIENT_NS = 50_000_000  # that a busy client may take to send its next request
_FRACTION_BITS = 24


def is_load(request: Request) -> bool:
    """Whether the engine computed anything for it."""
    return bool(request.input_tokens) and request.admitted_at is not None


def was_served(request: Request) -> bool:
    return request.outcome is None and request.time_to_first_token is not None and not request.incomplete


def is_measured(request: Request) -> bool:
    return was_served(request) and not request.is_at_edge


def of(requests: Sequence[Request], priorities: Sequence[int]) -> list[Job]:
    """The requests are loads, in the order of arrival.

    A window lacks what its first requests waited behind, so those arrive late, and leave the engine as it was then.
    """
    arrivals = accumulate((max(each.start, each.held_until) for each in requests), max)
    known = zip(requests, priorities, shared_prefixes.of(requests), arrivals, _ready_times(requests), strict=True)
    return [_job(requests[0].start, *each) for each in known]


def _job(origin: int, request: Request, priority: int, shared: tuple[int, int], arrived: int, ready: int) -> Job:
    output, left = max(1, request.output_tokens or 0), request.phases[-1].end
    first_token = next((each.start for each in request.phases if each.name == "decode"), left)
    arrival = _exact_seconds(arrived - origin)
    # An engine also counts the drafts that it accepted past the answer's end.
    gained = max(0, output - request.output_steps if request.output_steps > 0 else request.accepted_tokens)
    return Job(
        arrival,
        request.input_tokens or 1,
        output,
        priority,
        *shared,
        accepted_drafts=gained / max(1, output - 1 - gained),
        to_engine=max(0, _exact_seconds(ready - origin) - arrival),
        to_first_token=max(0, (request.time_to_first_token or 0) - (first_token - request.start) / 1e9),
        to_end=max(0, request.end - left) / 1e9,
        is_measured=is_measured(request),
        stops_itself=request.finish_reason != "length",
        max_tokens=max(0, request.max_tokens or 0),
        ignores_eos=request.ignores_eos,
    )


def _exact_seconds(nanoseconds: int) -> float:
    """Sums of these are not rounded, so requests that the engine could read at the same time keep their order."""
    return (nanoseconds << _FRACTION_BITS) // 10**9 / (1 << _FRACTION_BITS)


def _ready_times(requests: Sequence[Request]) -> list[int]:
    """When the engine could have read each request.

    That is when it was sent, unless the engine had no other work and still did not run it. So a program's first step
    waits until it has added all of its prompts, and a paused engine until it is resumed.
    """
    ready = [each.phases[0].start for each in requests]
    admitted = [each.admitted_at or 0 for each in requests]
    idle_since = woke_at = 0
    for at in sorted(range(len(requests)), key=admitted.__getitem__):
        if min(ready[at], admitted[at]) >= idle_since:
            woke_at = admitted[at]
        ready[at] = max(ready[at], woke_at)
        idle_since = max(idle_since, requests[at].phases[-1].end)
    return ready


def is_closed_loop(requests: Sequence[Request]) -> bool:
    """Whether a fixed number of clients each sent a request as soon as they had the answer to their last.

    With N clients, request N + 1 is sent just after the first end, the next one after the second end, and so on.
    An open load is at its peak for only a moment, so most of its requests come long after those ends. A third of
    the requests are enough to tell, since clients that have finished leave the rest of a closed loop below its peak.
    """
    starts, ends = sorted(each.start for each in requests), sorted(each.end for each in requests)
    clients = max(0, max((begun - bisect_right(ends, time) for begun, time in enumerate(starts, 1)), default=0))
    lags = sorted(start - end for start, end in zip(starts[clients:], ends, strict=False))
    if len(lags) < max(5, len(starts) / 10):
        return False
    gaps = sorted(later - earlier for earlier, later in pairwise(starts))
    if clients > 1 and gaps[len(gaps) // 4] > gaps[len(gaps) * 3 // 4] * 0.75:
        return False  # a timer sent them. Requests of one length then keep an open load at its peak too
    usual_gap = (starts[-1] - starts[0]) / len(starts)
    duration = median(each.seconds for each in requests) * 1e9
    # Chance gives a fast open load lags as short as a client's, but it takes a whole request's time to reach its peak.
    began_together = starts[clients - 1] - starts[0] < duration / 2
    return lags[len(lags) // 3] < min(duration / 20, max(CLIENT_NS * began_together, usual_gap / 4))
