"""Where start-up time went, and in which process. Each moment counts once, however many ranks were busy in it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import duration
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
_ROLES = {"api_server": "API server", "engine_core": "engine core", "worker": "worker", "program": "program"}
ON_CPU, WAITING_FOR_CPU, BLOCKED, OFF_CPU = "on a CPU", "waiting for a CPU", "blocked", "off the CPU"


class _Stretch(NamedTuple):
    """A time in which one kind of start-up work was under way."""

    precedence: int
    label: str
    start: int
    end: int


class Startup(NamedTuple):
    """One engine's start-up, and the work that its time went to."""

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


def in_words(work: str) -> str:
    """A key of `seconds_by_work`, as a sentence names it."""
    return "time between the phases" if work == UNEXPLAINED else work.replace(": ", " for ")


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


class Processes:
    """The names of a start-up's processes. Only some of a process's spans have its role, and only some its rank."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._roles: dict[tuple[int, int | None], str] = {}
        self._ranks: dict[tuple[int, int | None], int] = {}
        self._all = set()
        for each in spans:
            if attr.PID not in each.attributes:
                continue
            self._all.add(key := _key(each))
            if role := _ROLES.get(each.attributes.text(attr.ROLE) or ""):
                self._roles[key] = role
            if (rank := each.attributes.integer(attr.RANK)) is not None:
                self._ranks[key] = rank

    @property
    def are_several(self) -> bool:
        return len(self._all) > 1

    def name(self, span: Span) -> str | None:
        key = _key(span)
        role, (_, pid) = self._roles.get(key), key
        if role is None:
            return None if pid is None else f"process {pid}"
        alike = [each for each, other in self._roles.items() if other == role]
        if role == "worker" and key in self._ranks:
            role = f"worker of rank {self._ranks[key]}"
            alike = [each for each in alike if self._ranks.get(each) == self._ranks[key]]
        return role if len(alike) == 1 else f"{role} (process {pid})"


def _key(span: Span) -> tuple[int, int | None]:
    return span.launch, span.attributes.integer(attr.PID)


def import_states(imports: Span) -> Counter[str]:
    """Seconds in which a process worked, waited for a CPU or was blocked. It is empty for an older recording."""
    on_cpu, waiting = map(imports.attributes.number, (attr.IMPORTS_CPU_SECONDS, attr.IMPORTS_CPU_WAIT_SECONDS))
    if on_cpu is None:
        return Counter()
    rest = max(0, imports.seconds - on_cpu - (waiting or 0))
    others = {OFF_CPU: rest} if waiting is None else {WAITING_FOR_CPU: waiting, BLOCKED: rest}
    return Counter({ON_CPU: on_cpu, **others})


def imports_in_words(imports: Span) -> str:
    large = (
        (state, seconds) for state, seconds in import_states(imports).most_common() if seconds >= imports.seconds / 20
    )
    return ", ".join(f"{duration(seconds)} {state}" for state, seconds in large)
