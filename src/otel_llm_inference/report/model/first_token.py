"""The parts of a request's time that came before its first token."""

from collections.abc import Iterable

from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.schema import span
from otel_llm_inference.schema.parts import THREAD_WAITS


def time_before_first_token(recorded: Recorded, request: Request) -> dict[str, float]:
    """They add up to its TTFT at most. Empty if its time was not split."""
    if not (request.parts and request.phases) or (left := request.time_to_first_token) is None:
        return {}
    first = request.start + round(left * 1e9)

    def before(stretches: Iterable[tuple[int, int]]) -> float:
        return sum(max(0, min(end, first) - max(start, request.start)) for start, end in stretches) / 1e9

    def of_engine(spans: Iterable[Span]) -> float:
        return before((each.start, each.end) for each in spans if each.engine == request.engine)

    # The queue and the prefill end before the first token. The other parts can lie on either side of it.
    most = {part: seconds for part, seconds in request.parts.items() if part.startswith("queue.") or part == "prefill"}
    outside = left - before((each.start, each.end) for each in request.phases if each.name != "proxy")
    for part in *THREAD_WAITS, "server":
        most[part] = min(outside, request.parts.get(part, 0))
        outside -= most[part]
    most["preempted"] = before((each.start, each.end) for each in request.phases if each.name == "preempted")
    most["compile"], most["slowdown"] = of_engine(recorded.compiles), of_engine(recorded.spans(span.SLOWDOWN))
    most["interference"] = left
    found = {}
    for part, seconds in most.items():
        if (seconds := min(seconds, request.parts.get(part, 0), left)) > 0:
            found[part], left = seconds, left - seconds
    return found
