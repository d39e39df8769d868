"""Many requests that one id names, such as the inputs of one call, summed up in a few lines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from otel_llm_inference.report import labels
from otel_llm_inference.report.model.figures import latency
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import counted, duration, listed, share, shortened
from otel_llm_inference.schema import parts

MAX_VICTIMS = 3


def heading(requests: Sequence[Request]) -> str:
    """A trace can have several responses, and a client can use one response id for many calls."""
    responses, traces = {each.response_id for each in requests}, {each.trace_id for each in requests}
    seconds = (max(each.end for each in requests) - min(each.start for each in requests)) / 1e9
    if len(responses) == 1 and (name := responses.pop()):
        is_one_call = max(each.start for each in requests) < min(each.end for each in requests)
        if is_one_call:
            return f"{name} took {duration(seconds)}, for a call of {counted(len(requests), 'sequence')}"
        return f"{name} names {counted(len(requests), 'request')} over {duration(seconds)}"
    subject = f"Trace {traces.pop()} has" if len(traces) == 1 else "That id names"
    return f"{subject} {counted(len(requests), 'request')} over {duration(seconds)}"


def facts(requests: Sequence[Request]) -> Iterator[str]:
    if tenants := sorted({each.tenant for each in requests if each.tenant}):
        yield f"tenant{'s' * (len(tenants) > 1)} {listed(tenants, 3)}"
    yield counted(sum(each.input_tokens or 0 for each in requests), "prompt token")
    yield counted(sum(each.output_tokens or 0 for each in requests), "output token")
    for outcome, count in Counter(each.outcome for each in requests if each.outcome).most_common(3):
        yield f"{count:,} {outcome if outcome in ('aborted', 'unread') else f'failed with {shortened(outcome)}'}"


def sections(recorded: Recorded, requests: Sequence[Request]) -> list[tuple[str, list[str]]]:
    return [
        ("Latency", [*_latencies(requests)]),
        ("Time", [*_time(requests)]),
        ("Caused", [*_caused(recorded, requests)]),
    ]


def _latencies(requests: Sequence[Request]) -> Iterator[str]:
    for kind in latency.KINDS.values():
        if values := [value for each in requests if (value := kind.endured(each)) is not None]:
            lowest, middle, highest = map(duration, (min(values), median(values), max(values)))
            yield f"{kind.label} from {lowest} to {highest}, median {middle}"


def _time(requests: Sequence[Request]) -> Iterator[str]:
    spent: Counter[str] = Counter()
    for each in requests:
        spent.update(each.parts)
    if whole := sum(spent.values()):
        yield f"They spent {labels.time_by_part(spent)}."
    if (own := sum(each.own_call_seconds for each in requests)) >= whole * parts.MIN_BLAMED_SHARE > 0:
        yield f"They lost {share(own, whole)} of their time to each other."


def _caused(recorded: Recorded, requests: Sequence[Request]) -> Iterator[str]:
    if steps := sum(each.step_seconds or 0 for each in requests):
        yield f"They took {duration(steps)} of step time."
    own = {it.id for each in requests for it in (each, each.prefill_half) if it}
    own |= {each.response_id for each in requests if each.response_id}
    victims = (
        (sum(parts.in_all(delay) for delay in each.delayed_by if delay.id in own), each.id)
        for each in recorded.requests
        if each.id not in own
    )
    if costs := sorted((each for each in victims if each[0]), reverse=True):
        worst = listed([f"{shortened(id, 48)} {duration(cost)}" for cost, id in costs[:MAX_VICTIMS]])
        yield f"They cost {worst}." + " Others lost no more than that to them." * (len(costs) > MAX_VICTIMS)
