"""The data of the charts over time, cut down to what a screen can show. Times are seconds from the first."""

from collections.abc import Iterator, Sequence
from typing import Any

from otel_llm_inference.log import printable
from otel_llm_inference.report.analysis.findings import slowdowns
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Span, Step
from otel_llm_inference.report.output.page import holders, pool
from otel_llm_inference.report.output.page.holders import MAX_TIMES
from otel_llm_inference.report.wording import counted, duration, shortened
from otel_llm_inference.schema import attr, span

MAX_MARKS = 200


def build(recorded: Recorded, listed: Sequence[Request]) -> dict[str, Any] | None:
    if not recorded.requests and not recorded.steps:
        return None
    events = {
        "compile": recorded.compiles_in("serving"),
        "stall": recorded.stalls,
        "slowdown": [*filter(slowdowns.has_own_cause, recorded.spans(span.SLOWDOWN))],
        "crash": recorded.spans(span.CRASH),
        "preemption": recorded.spans(span.PREEMPTION),
    }
    lasting: list[Sequence[Request | Step | Span]] = [recorded.requests, recorded.steps, *events.values()]
    origin = min(each.start for kind in lasting for each in kind)
    length = max(1e-3, max((each.start - origin) / 1e9 + each.seconds for kind in lasting for each in kind))
    pool_size = sum(each.device_blocks or 0 for each in recorded.engines.values())
    notes: list[str] = []
    if len(engines := {each.engine for each in recorded.requests}) > 1:
        notes.append(f"The charts show {len(engines)} engines together.")
    if not recorded.census.is_all_traced:
        traced = f"Only {len(recorded.requests):,} of {recorded.request_count:,} requests were traced"
        notes.append(f"{traced}, so waiting and running requests come from the metrics, and throughput is not charted.")
    elif recorded.requests:
        notes.append("Throughput spreads each request's tokens evenly over its decode, except where the engine paused.")
    load = recorded.load_over_time(origin, length)
    if load["output"] and (uncounted := sum(map(_lacks_output_count, recorded.requests))):
        notes.append(f"It leaves out {counted(uncounted, 'request')} whose output was not counted, as in a crash.")
        load["output"] = load["output"] if any(load["output"]) else None
    held = holders.read(recorded, origin, length, notes)
    if active := pool.peaks(recorded, held, origin, length):
        notes.append("Between the engine's own counts, the pool is estimated from its holders and its preemptions.")
    return {
        "origin": origin / 1e9,
        "length": length,
        "load": load | {"active": active, "limit": pool_size or None},
        **holders.build(recorded, held, listed),
        "steps": _steps(recorded, origin, length, notes),
        "marks": [mark for kind, spans in events.items() for mark in _marks(kind, spans, origin, length, notes)],
        "notes": notes,
    }


def _lacks_output_count(request: Request) -> bool:
    return request.output_tokens is None and any(each.name == "decode" for each in request.phases)


def _steps(recorded: Recorded, origin: int, length: float, notes: list[str]) -> list[list[Any]]:
    steps, traced = recorded.ended_steps, len(recorded.steps)
    if traced < recorded.step_count:
        notes.append(f"{traced:,} of {recorded.step_count:,} steps were traced: a sample, and those that stood out.")
    if len(steps) < traced:
        notes.append(f"Step time leaves out {counted(traced - len(steps), 'step')} that failed or never ended.")
    if len(steps) > MAX_TIMES:
        slowest: dict[tuple[int, str], Step] = {}
        for step in sorted(steps, key=lambda each: each.seconds):
            slowest[int((step.start - origin) / 1e9 / length * MAX_TIMES / 2), step.kind] = step
        steps = sorted(slowest.values(), key=lambda each: each.start)
        notes.append(f"The slowest step of each kind in every {duration(2 * length / MAX_TIMES)} is drawn.")
    return [
        [
            round((each.start - origin) / 1e9, 6),
            round(max(each.seconds, 1e-6), 6),
            each.kind,
            each.number,
            each.batch_size,
        ]
        for each in steps
    ]


def _marks(kind: str, spans: list[Span], origin: int, length: float, notes: list[str]) -> Iterator[dict[str, Any]]:
    if len(spans) > MAX_MARKS:
        by_length = sorted(spans, key=lambda each: each.seconds)
        kept = {int((each.start - origin) / 1e9 / length * MAX_MARKS): each for each in by_length}
        notes.append(f"{len(kept):,} of {len(spans):,} {kind}s are marked, spread over the run.")
        spans = list(kept.values())
    for each in spans:
        if kind == "preemption":
            label = f"{shortened(each.attributes.text(attr.REQUEST_ID) or 'a request', 48)} preempted"
        elif kind == "slowdown":
            lost, cause = each.attributes.number(attr.LOST_SECONDS) or 0, each.attributes.text(attr.SLOWDOWN_CAUSE)
            label = f"Slowdown, {duration(lost)} lost: {shortened(cause or 'unknown')}"
        elif kind == "crash":
            label = f"Crash: {shortened(each.attributes.text(attr.ERROR_TYPE) or 'an error')}"
        else:
            label = f"{'Late compile' if kind == 'compile' else 'Stall'}, {duration(each.seconds)}"
        start = (each.start - origin) / 1e9
        yield {"kind": kind, "start": round(start, 6), "end": round(start + each.seconds, 6), "label": printable(label)}
