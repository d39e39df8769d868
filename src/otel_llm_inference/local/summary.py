"""What a run amounts to, gathered in bounded memory from exports that come in any order."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from otel_llm_inference.local import telemetry
from otel_llm_inference.local.otlp_json import Export
from otel_llm_inference.local.startup_time import StartupTime
from otel_llm_inference.local.telemetry import Attributes, Span
from otel_llm_inference.local.totals import Totals
from otel_llm_inference.schema import attr, metric, registry, span

MOST_LISTED = 5
STAGES = registry.ATTRIBUTES[attr.STAGE].values
_Kind = TypeVar("_Kind", bound=Hashable)


class Engine(NamedTuple):
    name: str
    model: str


class Layout(NamedTuple):
    blocks: int | None
    block_size: int | None
    groups: int | None
    bytes: int | None
    shapes: tuple[str, ...]


class FirstFew(Generic[_Kind]):
    """The first few distinct values, and whether there were more."""

    def __init__(self) -> None:
        self.values: list[_Kind] = []
        self.has_more = False

    def add(self, value: _Kind) -> None:
        if value in self.values:
            return
        if len(self.values) < MOST_LISTED:
            self.values.append(value)
        else:
            self.has_more = True


class Summary:
    def __init__(self) -> None:
        self.exports = 0
        self.has_our_data = False
        self.schema_version = 0
        self.engines: FirstFew[Engine] = FirstFew()
        self.engine_versions: dict[Engine, str] = {}
        self.startup_time = StartupTime()
        self.layouts: FirstFew[Layout] = FirstFew()
        self.compiles: Counter[str] = Counter()  # by stage, as are their seconds
        self.compile_seconds: defaultdict[str, float] = defaultdict(float)
        self.uncompiled: Counter[str] = Counter()  # by outcome
        self.slowest_late_compiles: list[Span] = []
        self.request_spans = 0
        self.largest_requests: list[Span] = []
        self.totals = Totals(
            metric.STEP_DURATION,
            metric.STEP_REQUESTS,
            metric.STEP_TOKENS,
            metric.TOKENS,
            metric.REQUEST_DURATION,
            metric.PREEMPTIONS,
            metric.HOOK_STATUS,
            metric.DROPPED,
        )

    def add(self, export: Export) -> None:
        self.exports += 1
        self.schema_version = max(self.schema_version, telemetry.schema_version(export))
        for found in telemetry.spans(export):
            self._note_engine(found.attributes)
            self._add_span(found)
        for point in telemetry.points(export):
            self._note_engine(point.attributes)
            self.totals.add(point)

    def hook_states(self) -> dict[str, str]:
        """Each hook's state: a bad one, if it ever had one."""
        states: dict[str, str] = {}
        for point in sorted(self.totals.series(metric.HOOK_STATUS), key=lambda point: point.time):
            hook, state = point.attributes.text(attr.HOOK_NAME), point.attributes.text(attr.HOOK_STATE)
            if hook and state and point.value and (state != "active" or hook not in states):
                states[hook] = state
        return states

    def _note_engine(self, attributes: Attributes) -> None:
        self.has_our_data = True
        name, model = attributes.text(attr.ENGINE_NAME), attributes.text(attr.MODEL)
        if name is None or model is None:
            return
        engine = Engine(name, model)
        self.engines.add(engine)
        if (version := attributes.text(attr.ENGINE_VERSION)) and engine in self.engines.values:
            self.engine_versions[engine] = version

    def _add_span(self, found: Span) -> None:
        self.startup_time.add(found)
        if found.name == span.KV_CACHE_INIT:
            self._add_layout(found.attributes)
        elif found.name == span.COMPILE:
            self._add_compile(found)
        elif found.name == span.REQUEST:
            self.request_spans += 1
            self.largest_requests = sorted([*self.largest_requests, found], key=_largest_first)[:MOST_LISTED]

    def _add_layout(self, attributes: Attributes) -> None:
        layout = Layout(
            blocks=attributes.integer(attr.KV_BLOCKS),
            block_size=attributes.integer(attr.KV_BLOCK_SIZE),
            groups=attributes.integer(attr.KV_GROUPS),
            bytes=attributes.integer(attr.KV_BYTES),
            shapes=attributes.texts(attr.KV_LAYOUT),
        )
        if any(layout):
            self.layouts.add(layout)

    def _add_compile(self, compile: Span) -> None:
        stage = compile.attributes.text(attr.STAGE)
        stage = stage if stage is not None and stage in STAGES else "unknown"
        self.compiles[stage] += 1
        self.compile_seconds[stage] += compile.seconds
        outcome = compile.attributes.text(attr.COMPILE_OUTCOME)
        if outcome == "eager" or outcome == "failed":
            self.uncompiled[outcome] += 1
        if stage == "serving":
            slowest = sorted([*self.slowest_late_compiles, compile], key=lambda each: -each.seconds)
            self.slowest_late_compiles = slowest[:MOST_LISTED]


def _largest_first(request: Span) -> tuple[int, int, int]:
    number = request.attributes.integer
    return -(number(attr.DEVICE_BLOCKS_PEAK) or 0), -(number(attr.PREEMPTIONS) or 0), request.start
