"""The requests at a window's edges, which shared the engine with others that the window lacks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from otel_llm_inference.report.model.distribution import percentile
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import OpenRequests

QUEUE_NS = 250_000_000  # a shorter wait is only for the step under way


def mark(requests: Sequence[Request], starts: Mapping[int, int], still_open: Mapping[int, OpenRequests]) -> None:
    """Both mappings are by launch."""
    cut: defaultdict[int, list[tuple[Request, int]]] = defaultdict(list)
    running = {launch for launch, each in still_open.items() if each.running}
    for each in requests if starts or running else ():
        launch = each.engine[0]
        if (admitted := each.admitted_at) is None:
            continue
        if each.start < starts.get(launch, 0):
            each.is_at_edge, each.held_until = True, min(admitted, starts[launch])
        if launch in running:
            cut[launch].append((each, admitted))
    for group in cut.values():
        # Nearly all of those that are still running began within this time of the end.
        reach = percentile(sorted(each.end - admitted for each, admitted in group), 90)
        whole_until = max(each.end for each, _ in group) - reach
        for each, admitted in group:
            each.is_at_edge |= admitted > whole_until


def backlog(requests: Sequence[Request]) -> int:
    """How many were in a queue when the window began."""
    return sum((each.admitted_at or 0) > each.held_until + QUEUE_NS for each in requests if each.held_until)
