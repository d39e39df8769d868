"""Time that requests lost in the queue, to each other's prefills, and outside the engine."""

from collections.abc import Iterator, Sequence

from otel_llm_inference.report.findings import remedies
from otel_llm_inference.report.findings.finding import Finding, Severity
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.wording import counted, duration, share, shortened
from otel_llm_inference.schema import metric
from otel_llm_inference.schema.parts import PARTS, Delay

LONG_QUEUE_SECONDS = 5
LONG_INTERFERENCE_SECONDS = 1
LEAST_SHARE = 0.25  # of a request's own time
_QUEUE = [part for part in PARTS if part.startswith("queue.")]


def _queued(request: Request) -> float:
    return sum(request.parts.get(part, 0) for part in _QUEUE) if request.parts else request.queued_seconds or 0


def _severity(recorded: Recorded, *parts: str) -> Severity:
    """A program that submits all its work at once waits by design, unless a few long prompts are the cause."""
    is_served = bool(recorded.totals.series(metric.LOOP_LAG))
    return "warning" if is_served or remedies.is_due_to_few(recorded, *parts) else "note"


def _blame(recorded: Recorded, parts: Sequence[str]) -> Iterator[str]:
    lost = sum(each.parts.get(part, 0) for each in recorded.requests for part in parts)
    for (id, tenant), milliseconds in remedies.culprits(recorded, parts).most_common(2):
        if (seconds := milliseconds / 1000) >= lost / 10:
            found = recorded.requests_by_id.get(id)
            prompt = (
                f", with a prompt of {counted(found.input_tokens, 'token')}," if found and found.input_tokens else ""
            )
            who = Delay(shortened(id), tenant and shortened(tenant), parts[0], seconds)
            yield f"{who.who}{prompt} {who.deed}: {duration(seconds)} of their {duration(lost)}."


def queueing(recorded: Recorded) -> Finding | None:
    long = [each for each in recorded.requests if _queued(each) >= max(LONG_QUEUE_SECONDS, each.seconds * LEAST_SHARE)]
    if not long:
        return None
    longest, queued = max(long, key=_queued), sum(map(_queued, recorded.requests))
    part = max(reversed(_QUEUE), key=lambda part: sum(each.parts.get(part, 0) for each in long))
    summary = f"{counted(len(long), 'request')} queued for {'up to ' * (len(long) > 1)}{duration(_queued(longest))}"
    summary += "." if part == "queue.other" else f", mostly {PARTS[part]}."
    whole = sum(each.seconds for each in recorded.requests)
    evidence = [
        *_blame(recorded, [part]),
        f"{shortened(longest.id)} waited longest. In all, {share(queued, whole)} of requests' time was queued.",
    ]
    severity, advice = _severity(recorded, part), remedies.remedy(recorded, part)
    return Finding("queueing", severity, summary, evidence, advice, len(long), _queued(longest), waiting=queued)


def interference(recorded: Recorded) -> Finding | None:
    def lost(request: Request) -> float:
        return request.interference_seconds or 0

    hit = [
        each for each in recorded.requests if lost(each) >= max(LONG_INTERFERENCE_SECONDS, each.seconds * LEAST_SHARE)
    ]
    if not hit:
        return None
    worst, waiting = max(hit, key=lost), sum(map(lost, recorded.requests))
    summary = f"Other requests' prefills held up {counted(len(hit), 'request')}"
    summary += f" for {'up to ' * (len(hit) > 1)}{duration(lost(worst))}."
    evidence = [
        *_blame(recorded, ["interference"]),
        f"{shortened(worst.id)} lost most: {share(lost(worst), worst.seconds)} of its {duration(worst.seconds)}.",
    ]
    # Under a steady load every request pays for the others' prefills, as they do for its own.
    severity: Severity = "warning" if remedies.is_due_to_few(recorded, "interference") else "note"
    advice = remedies.remedy(recorded, "interference")
    return Finding("interference", severity, summary, evidence, advice, len(hit), lost(worst), waiting=waiting)


def outside_engine(recorded: Recorded) -> Finding | None:
    def lost(request: Request) -> float:
        return request.parts.get("server", 0)

    long = [each for each in recorded.requests if lost(each) >= max(LONG_QUEUE_SECONDS, each.seconds * LEAST_SHARE)]
    if not long:
        return None
    worst = max(long, key=lost)
    summary = (
        f"{counted(len(long), 'request')} spent {'up to ' * (len(long) > 1)}{duration(lost(worst))} outside the engine."
    )
    before = (worst.phases[0].start - worst.start) / 1e9 if worst.phases else 0
    seconds, where, advice = max(
        (before, "before it was queued", "Unless the server was paused, look at middleware, tokenizing and media."),
        (worst.proxy_seconds, "between the prefill and the decode node", "Look at the proxy."),
        (
            lost(worst) - before - worst.proxy_seconds,
            "after the engine had done with it",
            "Look at the detokenizer, the server's event loop, and whether clients read their answers.",
        ),
    )
    evidence = [f"{shortened(worst.id)} lost most: {duration(seconds)} {where}."]
    severity, waiting = _severity(recorded), sum(map(lost, long))
    return Finding("slow-server", severity, summary, evidence, advice, len(long), lost(worst), waiting=waiting)
