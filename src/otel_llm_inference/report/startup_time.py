"""Where start-up time went. Each moment counts once, however many spans and ranks were busy in it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.schema import attr, registry, span

UNEXPLAINED = "other"

# A moment goes to the first of these that was under way, so the more specific come first.
WORK = {
    span.COMPILE: "compiling",
    span.KV_CACHE_INIT: "KV cache set-up",
    span.MODEL_LOAD: "model load",
    span.WARMUP_PHASE: "warm-up",
    span.WARMUP: "warm-up",
    span.SCHEDULER_INIT: "scheduler set-up",
    span.DEVICE_INIT: "device set-up",
    span.WORKER_INIT: "worker set-up",
    span.ENGINE_CONFIG: "configuration",
    span.IMPORTS: "imports",
}
_PRECEDENCE = {name: index for index, name in enumerate(WORK)}


class _Stretch(NamedTuple):
    precedence: int
    label: str
    start: int
    end: int


class Startup(NamedTuple):
    root: Span
    parts: list[Span]  # by start, the longer first
    seconds_by_work: dict[str, float]  # largest first; they sum to the root's duration


def startups(roots: Iterable[Span], work: Iterable[Span]) -> list[Startup]:
    by_trace: defaultdict[str, list[Span]] = defaultdict(list)
    for each in sorted(work, key=lambda each: (each.start, -each.end)):
        by_trace[each.trace_id].append(each)
    found = []
    for root in sorted(roots, key=lambda each: each.start):
        parts = [each for each in by_trace[root.trace_id] if each.start < root.end]
        stretches = [_Stretch(_PRECEDENCE[each.name], label(each), each.start, each.end) for each in parts]
        found.append(Startup(root, parts, _share_out(root, stretches)))
    return found


def imports_of(startup: Startup) -> list[Span]:
    """One for each process, the longest first."""
    return sorted((each for each in startup.parts if each.name == span.IMPORTS), key=lambda each: -each.seconds)


def label(work: Span) -> str:
    phase = work.attributes.text(attr.PHASE)
    return f"{WORK[work.name]}: {phase}" if phase in registry.ATTRIBUTES[attr.PHASE].values else WORK[work.name]


def _share_out(root: Span, stretches: list[_Stretch]) -> dict[str, float]:
    whole = _Stretch(len(WORK), UNEXPLAINED, root.start, root.end)
    edges = sorted(
        (min(max(time, root.start), root.end), is_end, stretch)
        for stretch in [whole, *stretches]
        if stretch.start < stretch.end
        for is_end, time in enumerate((stretch.start, stretch.end))
    )
    under_way: Counter[_Stretch] = Counter()
    spent: Counter[str] = Counter()
    for (time, is_end, stretch), (next_time, _, _) in itertools.pairwise(edges):
        if is_end:
            under_way -= Counter([stretch])
        else:
            under_way[stretch] += 1
        if next_time > time:
            innermost = min(under_way, key=lambda each: (each.precedence, -each.start))
            spent[innermost.label] += next_time - time
    return {label: nanoseconds / 1e9 for label, nanoseconds in spent.most_common()}
