"""Where start-up time went. Each moment counts once, however many spans and ranks were busy in it."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_llm_inference.local.telemetry import Span
from otel_llm_inference.schema import attr, registry, span

MOST_TRACES = 32
MOST_STRETCHES = 5000
UNEXPLAINED = "other"

# A moment goes to the first of these that was under way, so the more specific come first.
_WORK = {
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
_PRECEDENCE = {name: index for index, name in enumerate(_WORK)}


class _Stretch(NamedTuple):
    precedence: int
    label: str
    start: int
    end: int


@dataclass
class _Trace:
    root: Span | None = None
    stretches: list[_Stretch] = field(default_factory=list)


class Startup(NamedTuple):
    root: Span
    seconds_by_work: dict[str, float]  # largest first; they sum to the root's duration


class StartupTime:
    def __init__(self) -> None:
        self.count = 0
        self._traces: dict[str, _Trace] = {}

    def add(self, found: Span) -> None:
        if found.name == span.STARTUP:
            self.count += 1
            if trace := self._trace(found.trace_id):
                trace.root = found
        elif _is_startup_work(found):
            trace = self._trace(found.trace_id)
            if trace and len(trace.stretches) < MOST_STRETCHES:
                trace.stretches.append(_Stretch(_PRECEDENCE[found.name], _label(found), found.start, found.end))

    def startups(self) -> list[Startup]:
        return [
            Startup(each.root, _share_out(each.root, each.stretches)) for each in self._traces.values() if each.root
        ]

    def _trace(self, trace_id: str) -> _Trace | None:
        if trace_id not in self._traces and len(self._traces) >= MOST_TRACES:
            rootless = next((key for key, trace in self._traces.items() if trace.root is None), None)
            if rootless is None:
                return None
            del self._traces[rootless]
        return self._traces.setdefault(trace_id, _Trace())


def _is_startup_work(found: Span) -> bool:
    return found.attributes.text(attr.STAGE) == "warmup" if found.name == span.COMPILE else found.name in _WORK


def _label(work: Span) -> str:
    phase = work.attributes.text(attr.PHASE)
    return f"{_WORK[work.name]}: {phase}" if phase in registry.ATTRIBUTES[attr.PHASE].values else _WORK[work.name]


def _share_out(root: Span, stretches: list[_Stretch]) -> dict[str, float]:
    whole = _Stretch(len(_WORK), UNEXPLAINED, root.start, root.end)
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
