"""One rank or engine had a queue while another had room."""

from otel_llm_inference.report.analysis import balancing
from otel_llm_inference.report.analysis.finding import About, Finding, Severity
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import duration, share, shortened
from otel_llm_inference.schema.parts import NOTABLE_SHARE

MIN_NOTED_SHARE = 0.02  # of requests' time


def imbalance(recorded: Recorded) -> Finding | None:
    if not (found := recorded.imbalance).is_main_cause:
        return None
    whole = sum(recorded.traffic.seconds_by_part.values())
    is_grave = found.seconds >= NOTABLE_SHARE * whole or bool(recorded.census.setbacks("queueing").requests)
    if not is_grave and found.seconds < MIN_NOTED_SHARE * whole:
        return None
    evidence = [
        f"That is {share(found.seconds, whole)} of requests' time. One has room when it has no queue, and runs at "
        "most half as many requests."
    ]
    waits = [(wait, each) for each in recorded.requests if (wait := found.of(each)).seconds]
    if waits:
        worst, request = max(waits, key=lambda each: (each[0], each[1].id))
        line = f"{shortened(request.id)} lost most: {duration(worst.seconds)} while {shortened(worst.peer)} had room."
        evidence.append(About(line, request))
    severity: Severity = "warning" if is_grave else "note"
    summary, advice = balancing.described(recorded), balancing.advice(recorded)
    # It is the cause of the queue, so it comes before the findings on that.
    return Finding("imbalance", severity, summary, evidence, advice, len(waits) or 1, found.seconds, waiting=whole)
