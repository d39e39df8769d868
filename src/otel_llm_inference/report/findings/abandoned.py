"""Requests whose clients gave up while they waited. Latency leaves them out, so an overload can look quick."""

from otel_llm_inference.report.findings import remedies
from otel_llm_inference.report.findings.finding import Finding, examples
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import counted, duration, share
from otel_llm_inference.schema import parts

LEAST_REQUESTS, LEAST_SHARE = 3, 0.05


def abandoned_requests(recorded: Recorded) -> Finding | None:
    """Someone who stops an answer that is coming as it should is not counted."""
    gone = [each for each in recorded.requests if each.was_abandoned]
    if len(gone) < max(LEAST_REQUESTS, LEAST_SHARE * len(recorded.requests)):
        return None
    whole = sum(each.seconds for each in gone)
    spent = {
        part: sum(each.parts.get(part, 0) for each in gone) for part in parts.PARTS if part not in parts.ON_ITS_TOKENS
    }
    part, seconds = parts.largest_first(spent)[0]
    summary = f"Clients gave up on {len(gone):,} of {counted(len(recorded.requests), 'request')} while they waited,"
    summary += f" after {duration(whole / len(gone))} on average."
    evidence = [f"They spent {share(seconds, whole)} of their time {parts.PARTS[part]}."] if seconds else []
    advice = remedies.remedy(recorded, part if seconds else "queue.other")
    if sum(each.parts.get(own, 0) for each in gone for own in parts.ON_ITS_TOKENS) > whole / 2:
        unstreamed = sum(each.is_unstreamed for each in gone)
        whose = "Their answers" if unstreamed == len(gone) else f"{unstreamed:,} of their answers"
        evidence = [f"{whose} were being generated, and were not streamed."]
        advice = "Stream those answers, ask for fewer tokens, or give the clients a longer timeout."
    evidence.append(" ".join(["The latency figures leave them out.", *examples(gone)]))
    return Finding("abandoned-request", "warning", summary, evidence, advice, len(gone), waiting=whole)
