"""Requests that waited for one of the API server's tokenizer or media threads, and those that held the threads."""

from collections.abc import Iterator

from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.finding import About, Finding
from otel_llm_inference.report.analysis.findings.waiting import wait_range
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import counted, duration, share, shortened
from otel_llm_inference.schema import outcomes
from otel_llm_inference.schema.parts import PARTS, THREAD_WAITS, Delay

KIND = "preprocessing"
MAX_CULPRITS = 4
MIN_CULPRITS_SHARE = 0.1  # under an even load, each holds a thread for a little


def _waited(request: Request) -> float:
    return request.waited(KIND)


def busy_threads(recorded: Recorded) -> Finding | None:
    if not (found := recorded.census.setbacks(KIND)).requests:
        return None
    traced = {part: sum(each.parts.get(part, 0) for each in recorded.requests) for part in THREAD_WAITS}
    part = max(THREAD_WAITS, key=lambda each: max(traced[each], recorded.traffic.seconds_by_part.get(each, 0)))
    worst = max(found.traced, key=_waited, default=None)
    time = f"{duration(outcomes.WAITS[KIND][1])} or more"
    if worst and recorded.census.is_all_traced:
        time = wait_range(KIND, found.traced)
    place = PARTS[part].replace(" its ", " their ") if found.requests > 1 else PARTS[part]
    summary = f"{counted(found.requests, 'request')} spent {time} in the API server, {place}."
    evidence = [*_culprits(recorded, part, traced[part])]
    if worst:
        lost = f"{share(_waited(worst), worst.seconds)} of its {duration(worst.seconds)}"
        among = "" if recorded.census.is_all_traced else " of those traced"
        evidence.append(About(f"{shortened(worst.id)} lost most{among}: {lost}.", worst))
    advice, waiting = remedies.remedy(recorded, part), recorded.traffic.waited(KIND)
    seconds = _waited(worst) if worst else None
    return Finding(KIND, "warning", summary, evidence, advice, found.requests, seconds, waiting=waiting, part=part)


def _culprits(recorded: Recorded, part: str, lost: float) -> Iterator[str]:
    for (id, tenant, _), milliseconds in remedies.culprits(recorded, [part]).most_common(MAX_CULPRITS):
        if (seconds := milliseconds / 1000) >= lost * MIN_CULPRITS_SHARE:
            tokens = (culprit := recorded.requests_by_response.get(id)) and culprit.input_tokens
            prompt = f", with a prompt of {counted(tokens, 'token')}," if tokens else ""
            delay = Delay(shortened(id), tenant and shortened(tenant), part, seconds)
            yield f"{delay.who}{prompt} {delay.deed}: {duration(seconds)} of the {duration(lost)} that others waited."
