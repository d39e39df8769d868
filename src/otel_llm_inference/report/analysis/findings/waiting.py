"""Time that requests lost in the queue, to each other's work and outside the engine, and clients that gave up."""

from collections.abc import Iterator, Sequence

from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.finding import About, Finding, Severity, examples
from otel_llm_inference.report.analysis.findings import frozen_server
from otel_llm_inference.report.model.figures.census import Setbacks
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import counted, duration, share, shortened
from otel_llm_inference.schema import outcomes, parts
from otel_llm_inference.schema.parts import PARTS, WORK, Delay

_QUEUE = outcomes.WAITS["queueing"][0]
_NAMES = {"queueing": "queueing", "interference": "interference", "server": "slow-server"}
_WHERE = {"queueing": "in the queue", "interference": PARTS["interference"], "server": "outside the engine"}
MIN_ABANDONED, MIN_ABANDONED_SHARE = 3, 0.05


def _queued(request: Request) -> float:
    return request.waited("queueing")


def wait_range(kind: str, waiting: Sequence[Request]) -> str:
    """How long they waited. A count means little without the threshold from which a request is counted."""
    longest = duration(max(each.waited(kind) for each in waiting))
    return longest if len(waiting) == 1 else f"{outcomes.WAITS[kind][1]} s or more (up to {longest})"


def _is_by_another_kind(recorded: Recorded, victims: Sequence[Request]) -> bool:
    """Images or sampling options did it, and most victims are not blamed for the same themselves."""
    if not victims or (work := remedies.interfering_work(recorded, victims)) in (None, "prefill"):
        return False
    alike = {delay.name for each in recorded.requests for delay in each.delayed_by if delay.work == work}
    return 2 * sum(each.id in alike or each.response_id in alike for each in victims) < len(victims)


def _severity(recorded: Recorded, kind: str, found: Setbacks) -> Severity:
    """A program that submits all its work at once waits by design, unless a few long prompts are the cause.

    And under a steady load every request pays for the others' prefills or images, as they do for its own.
    """
    if kind == "interference" and _is_by_another_kind(recorded, found.traced):
        return "warning"
    is_served = kind != "interference" and recorded.metered.has_server
    return "warning" if is_served or 2 * found.by_long_prompts > found.requests else "note"


def _from_sample(recorded: Recorded, kind: str, found: Setbacks) -> Finding:
    """Not every request was traced, so the spans give only an example."""
    (parts, least), spent = outcomes.WAITS[kind], recorded.traffic.seconds_by_part
    waiting, part = recorded.traffic.waited(kind), max(reversed(parts), key=lambda part: spent.get(part, 0))
    count = f"{'At least ' * bool(recorded.census.unknown)}{counted(found.requests, 'request')}"
    summary = f"{count} spent {duration(least)} or more {_WHERE[kind]}."
    evidence = [f"In all, requests spent {duration(spent[part])} {PARTS[part]}."] if part in spent else []
    if worst := max(found.traced, key=lambda each: each.waited(kind), default=None):
        evidence.append(
            About(f"Of those traced, {shortened(worst.id)} lost most: {duration(worst.waited(kind))}.", worst)
        )
    if kind == "server":
        advice = "Look at middleware, tokenizing, the server's event loop, and whether clients read their answers."
    else:
        advice = remedies.remedy(recorded, part, is_by_long_prompts=2 * found.by_long_prompts > found.requests)
    severity = _severity(recorded, kind, found)
    return Finding(_NAMES[kind], severity, summary, evidence, advice, found.requests, waiting=waiting, part=part)


def _blame(recorded: Recorded, parts: Sequence[str]) -> Iterator[str]:
    lost = sum(each.parts.get(part, 0) for each in recorded.requests for part in parts)
    for (id, tenant, rank), milliseconds in remedies.culprits(recorded, parts).most_common(2):
        if (seconds := milliseconds / 1000) >= lost / 10:
            named = [delay for each in recorded.requests for delay in each.delayed_by if delay.id == id]
            work = next((each.work for each in named if each.part == "interference" and each.part in parts), "prefill")
            call = max(named, key=lambda each: each.sequences)
            found = recorded.requests_by_id.get(id) if work == "prefill" and call.sequences == 1 else None
            prompt = (
                f", with a prompt of {counted(found.input_tokens, 'token')}," if found and found.input_tokens else ""
            )
            id, tenant, response = shortened(id), tenant and shortened(tenant), shortened(call.response_id or "")
            who = Delay(id, tenant, parts[0], seconds, rank, work, sequences=call.sequences, response_id=response)
            cost = f"which cost others an estimated {duration(seconds)} of the {duration(lost)} that they lost"
            line = f"{who.who}{prompt} {who.deed}, {cost}."
            namesakes = [each for each in recorded.requests if each.id == call.id]
            # Blame is summed by id, so that of a reused id is not one request's.
            yield About(line, *namesakes) if len(namesakes) == 1 else line


def queueing(recorded: Recorded) -> Finding | None:
    if not (found := recorded.census.setbacks("queueing")).requests:
        return None
    if not recorded.census.is_all_traced:
        return _from_sample(recorded, "queueing", found)
    long = found.traced
    longest, queued = max(long, key=_queued), recorded.traffic.waited("queueing")
    part = max(reversed(_QUEUE), key=lambda part: sum(each.parts.get(part, 0) for each in long))
    summary = f"{counted(len(long), 'request')} queued for {wait_range('queueing', long)}"
    summary += "." if part == "queue.other" else f", mostly {PARTS[part]}."
    whole = sum(each.seconds for each in recorded.requests)
    in_all = f"In all, {share(queued, whole)} of requests' time was queued."
    evidence = [
        *_blame(recorded, [part]),
        About(f"{shortened(longest.id)} waited longest. {in_all}", longest),
    ]
    least = outcomes.WAITS["queueing"][1]
    if others := sum(_queued(each) >= least for each in recorded.requests) - len(long):
        minor = f"under {outcomes.MIN_SHARE:.0%} of {'their' if others > 1 else 'its'} time"
        evidence.append(f"That leaves out {counted(others, 'request')} that queued for {least} s too, but for {minor}.")
    severity, advice = _severity(recorded, "queueing", found), remedies.remedy(recorded, part)
    return Finding("queueing", severity, summary, evidence, advice, len(long), _queued(longest), None, queued, part)


def interference(recorded: Recorded) -> Finding | None:
    def lost(request: Request) -> float:
        return request.interference_seconds or 0

    if not (found := recorded.census.setbacks("interference")).requests:
        return None
    if not recorded.census.is_all_traced:
        return _from_sample(recorded, "interference", found)
    hit = found.traced
    worst, waiting = max(hit, key=lost), recorded.traffic.waited("interference")
    work = remedies.interfering_work(recorded, hit)
    summary = f"Other requests' {WORK[work].noun if work else 'work'} held up {counted(len(hit), 'request')}"
    summary += f" for an estimated {wait_range('interference', hit)}."
    evidence = [
        *_blame(recorded, ["interference"]),
        About(
            f"{shortened(worst.id)} lost most: {share(lost(worst), worst.seconds)} of its {duration(worst.seconds)}.",
            worst,
        ),
    ]
    severity = _severity(recorded, "interference", found)
    advice = remedies.remedy(recorded, "interference")
    return Finding(
        "interference", severity, summary, evidence, advice, len(hit), lost(worst), None, waiting, "interference"
    )


def outside_engine(recorded: Recorded) -> Finding | None:
    def lost(request: Request) -> float:
        return request.parts.get("server", 0)

    if not (found := recorded.census.setbacks("server")).requests:
        return None
    if not recorded.census.is_all_traced:
        return _from_sample(recorded, "server", found)
    long = found.traced
    worst = max(long, key=lost)
    summary = f"{counted(len(long), 'request')} spent {wait_range('server', long)} outside the engine."
    before = lost(worst) if worst.parts.keys() <= {*parts.IN_SERVER} else 0  # it never reached the engine
    if worst.phases:
        before = (worst.phases[0].start - worst.start) / 1e9 - worst.waited("preprocessing")
    seconds, where, advice = max(
        (before, "before it was queued", "Unless the server was paused, look at middleware, tokenizing and media."),
        (worst.proxy_seconds, "between the prefill and the decode node", "Look at the proxy."),
        (
            lost(worst) - before - worst.proxy_seconds,
            "after the engine had done with it",
            "Look at middleware, the detokenizer, the server's event loop, and whether clients read their answers.",
        ),
    )
    if worst.preparation:
        activity, seconds = worst.preparation
        where, advice = f"went to {parts.PREPARATION[activity]}", remedies.FOR_PREPARATION[activity]
    elif any(frozen_server.is_servers(it) and it.start < worst.end and worst.start < it.end for it in recorded.stalls):
        advice = "Start with the stall above."
    evidence: list[str] = [About(f"{shortened(worst.id)} lost most: {duration(seconds)} {where}.", worst)]
    severity, waiting = _severity(recorded, "server", found), recorded.traffic.waited("server")
    return Finding("slow-server", severity, summary, evidence, advice, len(long), lost(worst), waiting=waiting)


def abandoned_requests(recorded: Recorded) -> Finding | None:
    """Latency leaves these out, so an overload can look quick. To stop an answer that is flowing does not count."""
    census, gone = recorded.census, [each for each in recorded.requests if each.was_abandoned]
    if (count := census.abandoned) < max(MIN_ABANDONED, MIN_ABANDONED_SHARE * census.total):
        return None
    whole = census.abandoned_seconds
    summary = f"Clients gave up on {'at least ' * bool(census.unknown)}{count:,} of {counted(census.total, 'request')}"
    summary += f" while they waited, after {duration(whole / count)} on average."
    evidence, advice, part = _why_abandoned(recorded, gone)
    if evidence and len(gone) < count:
        evidence = [f"Going by the {len(gone):,} that were traced: {evidence[0][0].lower()}{evidence[0][1:]}"]
    evidence.append(" ".join(["The latency figures leave them out.", *examples(gone)]))
    return Finding("abandoned-request", "warning", summary, evidence, advice, count, waiting=whole, part=part)


def _why_abandoned(recorded: Recorded, gone: list[Request]) -> tuple[list[str], str, str | None]:
    if not gone:
        return [], "None of them was traced. Trace more requests to see what they waited for.", None
    whole = sum(each.seconds for each in gone)
    if sum(each.parts.get(own, 0) for each in gone for own in parts.ON_ITS_TOKENS) > whole / 2:
        unstreamed = sum(each.is_unstreamed for each in gone)
        whose = "Their answers" if unstreamed == len(gone) else f"{unstreamed:,} of their answers"
        advice = "Stream those answers, ask for fewer tokens, or give the clients a longer timeout."
        return [f"{whose} were being generated, and were not streamed."], advice, None
    spent = {
        part: sum(each.parts.get(part, 0) for each in gone) for part in parts.PARTS if part not in parts.ON_ITS_TOKENS
    }
    part, seconds = parts.largest_first(spent)[0]
    evidence = [f"They spent {share(seconds, whole)} of their time {parts.PARTS[part]}."] if seconds else []
    part = part if seconds else "queue.other"
    return evidence, remedies.remedy(recorded, part), part
