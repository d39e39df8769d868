"""Requests whose clients gave up while they waited. Latency leaves them out, so an overload can look quick."""

from otel_llm_inference.report.findings import remedies
from otel_llm_inference.report.findings.finding import Finding, examples
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.wording import counted, duration, share
from otel_llm_inference.schema import parts

MIN_REQUESTS, MIN_SHARE = 3, 0.05


def abandoned_requests(recorded: Recorded) -> Finding | None:
    """Someone who stops an answer that is coming as it should is not counted."""
    census, gone = recorded.census, [each for each in recorded.requests if each.was_abandoned]
    if (count := census.abandoned) < max(MIN_REQUESTS, MIN_SHARE * census.total):
        return None
    timed = census.latencies("duration", "abandoned") if count > len(gone) else []
    whole = sum(each.value for each in timed) or sum(each.seconds for each in gone)
    summary = f"Clients gave up on {'at least ' * bool(census.unknown)}{count:,} of {counted(census.total, 'request')}"
    summary += f" while they waited, after {duration(whole / count)} on average."
    evidence, advice = _why(recorded, gone)
    if evidence and len(gone) < count:
        evidence = [f"Going by the {len(gone):,} that were traced: {evidence[0][0].lower()}{evidence[0][1:]}"]
    evidence.append(" ".join(["The latency figures leave them out.", *examples(gone)]))
    return Finding("abandoned-request", "warning", summary, evidence, advice, count, waiting=whole)


def _why(recorded: Recorded, gone: list[Request]) -> tuple[list[str], str]:
    if not gone:
        return [], "None of them was traced. Trace more requests to see what they waited for."
    whole = sum(each.seconds for each in gone)
    if sum(each.parts.get(own, 0) for each in gone for own in parts.ON_ITS_TOKENS) > whole / 2:
        unstreamed = sum(each.is_unstreamed for each in gone)
        whose = "Their answers" if unstreamed == len(gone) else f"{unstreamed:,} of their answers"
        advice = "Stream those answers, ask for fewer tokens, or give the clients a longer timeout."
        return [f"{whose} were being generated, and were not streamed."], advice
    spent = {
        part: sum(each.parts.get(part, 0) for each in gone) for part in parts.PARTS if part not in parts.ON_ITS_TOKENS
    }
    part, seconds = parts.largest_first(spent)[0]
    evidence = [f"They spent {share(seconds, whole)} of their time {parts.PARTS[part]}."] if seconds else []
    return evidence, remedies.remedy(recorded, part if seconds else "queue.other")
