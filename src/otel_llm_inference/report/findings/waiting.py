"""Time that requests lost in the queue, to each other's prefills, and outside the engine."""

from collections.abc import Iterator, Sequence

from otel_llm_inference.report.census import Setbacks
from otel_llm_inference.report.findings import remedies
from otel_llm_inference.report.findings.finding import Finding, Severity
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.wording import counted, duration, share, shortened
from otel_llm_inference.schema import metric, outcomes
from otel_llm_inference.schema.parts import PARTS, Delay

_QUEUE = outcomes.WAITS["queueing"][0]
_NAMES = {"queueing": "queueing", "interference": "interference", "server": "slow-server"}
_WHERE = {"queueing": "in the queue", "interference": PARTS["interference"], "server": "outside the engine"}


def _queued(request: Request) -> float:
    return request.waited("queueing")


def _severity(recorded: Recorded, kind: str, found: Setbacks) -> Severity:
    """A program that submits all its work at once waits by design, unless a few long prompts are the cause.

    And under a steady load every request pays for the others' prefills, as they do for its own.
    """
    is_served = kind != "interference" and bool(recorded.totals.series(metric.LOOP_LAG))
    return "warning" if is_served or 2 * found.by_long_prompts > found.requests else "note"


def _from_metrics(recorded: Recorded, kind: str, found: Setbacks) -> Finding:
    """Not every request was traced, so the spans give only an example."""
    (parts, least), spent = outcomes.WAITS[kind], recorded.seconds_by_part
    waiting, part = outcomes.waited(kind, spent), max(reversed(parts), key=lambda part: spent.get(part, 0))
    count = f"{'At least ' * bool(recorded.census.unknown)}{counted(found.requests, 'request')}"
    summary = f"{count} spent {duration(least)} or more {_WHERE[kind]}."
    evidence = [f"In all, requests spent {duration(spent[part])} {PARTS[part]}."] if part in spent else []
    if worst := max(found.traced, key=lambda each: each.waited(kind), default=None):
        evidence.append(f"Of those traced, {shortened(worst.id)} lost most: {duration(worst.waited(kind))}.")
    if kind == "server":
        advice = "Look at middleware, tokenizing, the server's event loop, and whether clients read their answers."
    else:
        advice = remedies.remedy(recorded, part, is_by_long_prompts=2 * found.by_long_prompts > found.requests)
    severity = _severity(recorded, kind, found)
    return Finding(_NAMES[kind], severity, summary, evidence, advice, found.requests, waiting=waiting)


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
    if not (found := recorded.census.setbacks("queueing")).requests:
        return None
    if not recorded.census.is_all_traced:
        return _from_metrics(recorded, "queueing", found)
    long = found.traced
    longest, queued = max(long, key=_queued), sum(map(_queued, recorded.requests))
    part = max(reversed(_QUEUE), key=lambda part: sum(each.parts.get(part, 0) for each in long))
    summary = f"{counted(len(long), 'request')} queued for {'up to ' * (len(long) > 1)}{duration(_queued(longest))}"
    summary += "." if part == "queue.other" else f", mostly {PARTS[part]}."
    whole = sum(each.seconds for each in recorded.requests)
    evidence = [
        *_blame(recorded, [part]),
        f"{shortened(longest.id)} waited longest. In all, {share(queued, whole)} of requests' time was queued.",
    ]
    severity, advice = _severity(recorded, "queueing", found), remedies.remedy(recorded, part)
    return Finding("queueing", severity, summary, evidence, advice, len(long), _queued(longest), waiting=queued)


def interference(recorded: Recorded) -> Finding | None:
    def lost(request: Request) -> float:
        return request.interference_seconds or 0

    if not (found := recorded.census.setbacks("interference")).requests:
        return None
    if not recorded.census.is_all_traced:
        return _from_metrics(recorded, "interference", found)
    hit = found.traced
    worst, waiting = max(hit, key=lost), sum(map(lost, recorded.requests))
    summary = f"Other requests' prefills held up {counted(len(hit), 'request')}"
    summary += f" for {'up to ' * (len(hit) > 1)}{duration(lost(worst))}."
    evidence = [
        *_blame(recorded, ["interference"]),
        f"{shortened(worst.id)} lost most: {share(lost(worst), worst.seconds)} of its {duration(worst.seconds)}.",
    ]
    severity = _severity(recorded, "interference", found)
    advice = remedies.remedy(recorded, "interference")
    return Finding("interference", severity, summary, evidence, advice, len(hit), lost(worst), waiting=waiting)


def outside_engine(recorded: Recorded) -> Finding | None:
    def lost(request: Request) -> float:
        return request.parts.get("server", 0)

    if not (found := recorded.census.setbacks("server")).requests:
        return None
    if not recorded.census.is_all_traced:
        return _from_metrics(recorded, "server", found)
    long = found.traced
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
    severity, waiting = _severity(recorded, "server", found), sum(map(lost, long))
    return Finding("slow-server", severity, summary, evidence, advice, len(long), lost(worst), waiting=waiting)
