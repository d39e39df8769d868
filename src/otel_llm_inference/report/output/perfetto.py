"""Steps, requests and incidents in the Trace Event format, which Perfetto opens."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey
from otel_llm_inference.schema import attr, span

_OPENING = '{"traceEvents":['
_LANES_APART = 1_000_000


class _Slice(NamedTuple):
    """A bar on one of Perfetto's tracks, with the bars nested in it."""

    start: int
    end: int
    name: str
    details: dict[str, Any]
    inner: Iterable["_Slice"] = ()


def write(path: Path, recorded: Recorded) -> None:
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as earlier:
                if earlier.read(len(_OPENING)) != _OPENING.encode():
                    raise CannotReport(
                        f"{path} is not a Perfetto trace, and is left as it is. Give --perfetto another file."
                    )
        path.touch(0o600)
        path.write_text(_OPENING + ",\n".join(map(json.dumps, _events(recorded))) + "]}\n", "ascii")
    except OSError as error:
        raise CannotReport(f"{path} cannot be written: {error.strerror}.") from error


def _events(recorded: Recorded) -> Iterator[dict[str, Any]]:
    for pid, (key, tracks) in enumerate(_tracks(recorded).items(), 1):
        engine = recorded.engines.get(key)
        yield {
            "ph": "M",
            "pid": pid,
            "name": "process_name",
            "args": {"name": f"{engine.name}: {engine.model}" if engine else "engine"},
        }
        for number, (track, slices) in enumerate(tracks.items(), 1):
            named = set()
            for lane, each in _in_lanes(slices):
                where = {"pid": pid, "tid": number * _LANES_APART + lane}
                if lane not in named:
                    named.add(lane)
                    yield {"ph": "M", **where, "name": "thread_name", "args": {"name": track}}
                for it in each, *each.inner:
                    start, end = ((time - recorded.first_time) // 1000 for time in (it.start, it.end))
                    yield {"ph": "X", **where, "name": it.name, "ts": start, "dur": end - start, "args": it.details}


def _tracks(recorded: Recorded) -> dict[EngineKey, dict[str, list[_Slice]]]:
    found: defaultdict[EngineKey, dict[str, list[_Slice]]] = defaultdict(
        lambda: {"steps": [], "incidents": [], "requests": []}
    )
    for step in recorded.steps:
        details = {"number": step.number, "batch": step.batch_size, "tokens": step.tokens}
        found[step.engine]["steps"].append(
            _Slice(step.start, step.start + round(step.seconds * 1e9), step.kind, details)
        )
    for each in *recorded.compiles, *recorded.stalls, *recorded.spans(span.SLOWDOWN, span.CRASH):
        kind = each.name.removeprefix("llm_inference.")
        about = compiles.subject(each) if kind.startswith("compile") else each.attributes.text(attr.SLOWDOWN_CAUSE)
        found[each.engine]["incidents"].append(_Slice(each.start, each.end, f"{kind}: {about}" if about else kind, {}))
    for request in recorded.requests:
        known = {"trace_id": request.trace_id, "tenant": request.tenant, "outcome": request.outcome, **request.parts}
        whole = _Slice(request.start, request.end, request.id, known, _phases(request))
        found[request.engine]["requests"].append(whole)
    return found


def _phases(request: Request) -> Iterator[_Slice]:
    """Slices of one track must nest, so what overlaps an earlier phase is left out."""
    until = request.start
    for each in request.phases:
        if (end := min(each.end, request.end)) > (start := max(each.start, until)):
            until = end
            yield _Slice(start, end, each.name, {})


def _in_lanes(slices: list[_Slice]) -> Iterator[tuple[int, _Slice]]:
    """Each takes the lowest lane that is free."""
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for each in sorted(slices, key=lambda each: each.start):
        while busy and busy[0][0] <= each.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (each.end, lane))
        yield lane, each
