"""What the files say about their engines, gathered from exports that come in any order."""

import sys
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

from otel_llm_inference.report.model import compiles, cost_curve, halves, replicas, stalls, startup_time, window_edges
from otel_llm_inference.report.model.figures import over_time, prefix_cache, ranks, throughput
from otel_llm_inference.report.model.figures.census import Census
from otel_llm_inference.report.model.figures.incidents import Incidents
from otel_llm_inference.report.model.figures.latency import Latency
from otel_llm_inference.report.model.figures.metered import Metered
from otel_llm_inference.report.model.figures.outputs import Outputs
from otel_llm_inference.report.model.figures.prefix_cache import PrefixCache
from otel_llm_inference.report.model.figures.traffic import Traffic
from otel_llm_inference.report.model.figures.waste import Waste
from otel_llm_inference.report.model.identities import Identities
from otel_llm_inference.report.model.imbalance import Imbalance
from otel_llm_inference.report.model.request_spans import Requests
from otel_llm_inference.report.model.requests import PHASES, Request
from otel_llm_inference.report.model.telemetry import Attributes, EngineKey, OpenRequests, Point, Span, Step
from otel_llm_inference.report.model.totals import Totals
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.schema.parts import main_work
from otel_llm_inference.state.cost.curve import Curve

REPORT_FORMAT = "otel-llm-inference.report"
AS_AFTER_CAP = "as after --max-megabytes."  # ends the warning about files that `run` removed
_OF_RUN_TOO = (metric.END_MARK.name, metric.DROPPED.name, metric.EXIT_CODE.name)  # no sign of an engine


@dataclass
class Engine:
    """One engine of a recording: its model, its pools and its settings."""

    name: str
    model: str
    version: str | None = None
    device_blocks: int | None = None
    host_blocks: int | None = None
    layout: Span | None = None  # the last `kv_cache.init`
    settings: tuple[str, ...] = ()
    cost: Curve | None = None  # the last that it sent
    reserved_blocks: int = 0  # of the device's, which no request can hold

    @property
    def block_size(self) -> int | None:
        return self.layout.attributes.integer(attr.KV_BLOCK_SIZE) if self.layout else None


class Recorded:
    """All that a recording holds. Add every span and point, and call `finish`, before reading from it."""

    def __init__(self, has_details: bool = True) -> None:
        """Without details, requests have only their own sizes, times and outcomes, in half of the memory."""
        self.warnings: list[str] = []
        self.damage: list[str] = []  # the warnings that mean a loss of telemetry
        self.is_excerpt = False  # some of it is traces that were picked out of a store
        self.is_stored = False  # it comes from a reporter's own files, and not through a collector
        self.unread_deaths: Sequence[str] = ()  # the names of other launches that died in its window
        self.counted_spans = Identities()
        self.engines: dict[EngineKey, Engine] = {}
        self.steps: list[Step] = []
        self._gauges = over_time.Gauges([], [], [])
        self.launches_by_input: list[set[int]] = []
        self.failed_steps: list[Span] = []
        self.cut_spans = 0  # by a limit on their attributes
        self.first_time = sys.maxsize
        self._longest_retention = 0.0
        self.totals = Totals(
            *(metric.STEP_DURATION, metric.STEP_REQUESTS, metric.STEP_TOKENS, metric.PADDING_TOKENS),
            *(metric.TOKENS, metric.REQUEST_DURATION, metric.PREEMPTIONS, metric.KV_LIMIT, metric.STALLS),
            *(metric.COMPILES, metric.EAGER_FALLBACK, metric.BUCKETS, metric.BUCKET_UNUSED_TIME),
            *(metric.CRASHES, metric.HOOK_STATUS, metric.DROPPED, metric.SPANS, metric.END_MARK, metric.EXIT_CODE),
            *(metric.SLOWDOWN_TIME, metric.REQUEST_TIME, metric.KV_HITS, metric.KV_MISSES, metric.KV_PROJECTED_HITS),
            *(metric.KV_EVICTIONS, metric.KV_EVICTION_IDLE, metric.KV_USAGE, metric.REQUEST_ACTIVE),
            *(metric.TIME_TO_FIRST_TOKEN, metric.TIME_PER_OUTPUT_TOKEN, metric.FINE_TIME_PER_OUTPUT_TOKEN),
            *(metric.INTER_TOKEN_LATENCY, metric.ENGINE_ROLE, metric.KV_EXPIRED_LEASES),
            *(metric.STALL_AGE, metric.KV_RETAINED_AGE, metric.ENGINE_TIME, metric.SERVER_TIME, metric.LOOP_LAG),
            *(metric.REQUEST_LATENCY, metric.REQUEST_SETBACKS, metric.PREFILL_HALF_DURATION, metric.STEP_FAILURES),
            *(metric.FIRST_ARRIVAL, metric.LAST_END, metric.GAP_STEPS, metric.UNSEEN_FRONT_END),
            *(metric.DRAFT_TOKENS, metric.DECODE_TIME, metric.FAULTY_OUTPUTS),
            *(metric.WASTE_TIME, metric.REPEATED_TOKENS),
            *metric.BY_TENANT,
        )
        self.impossible_numbers = 0  # which were left out
        self.first_clock_steps: dict[int, int] = {}  # by launch, whose times keep to the clock that it first had
        self.counted_since: list[int] = []  # where a window cuts each reporter's totals, or 0
        self.window_starts: dict[int, int] = {}  # by launch, where a window cuts it
        self.read_with_lead_in: Callable[[], Recorded | None] = lambda: None
        self.still_open: dict[int, OpenRequests] = {}  # by launch
        self._has_details = has_details
        self._requests = Requests(has_details)
        self._stall_ages: list[Point] = []
        self._seen = Identities()  # until all is read
        self.has_spans = False
        whole = (span.STARTUP, *startup_time.WORK, span.COMPILE_RUNNING, span.PREEMPTION, span.KV_CACHE_RETAINED)
        whole += span.STALL, span.CRASH, span.SLOWDOWN, span.COST_MODEL
        whole += span.SPECULATION, span.CORRUPTED_OUTPUT
        self._spans: dict[str, list[Span]] = {name: [] for name in whole}
        self._descriptions: list[Span] = []
        self._takers: dict[str, Callable[[Span], None]] = {
            **dict.fromkeys(self._spans, self._keep),
            span.PREEMPTION: self._add_preemption,
            span.STEP: self._add_step,
            span.REQUEST: self._requests.add,
            span.REQUEST_KV_LEASE: self._requests.add_lease,
            **dict.fromkeys(PHASES, self._requests.add_phase),
        }

    @property
    def span_names(self) -> Container[str]:
        return self._takers

    def add_point(self, point: Point) -> None:
        if point.metric not in _OF_RUN_TOO:
            self.first_time = min(self.first_time, point.time)
        self._note_engine(point)
        self.totals.add(point)
        # These gauges go back to 0 when the engine ends, so their last points say nothing.
        if point.metric == metric.KV_RETAINED_AGE.name:
            self._longest_retention = max(self._longest_retention, point.value)
        elif point.value and point.metric == metric.STALL_AGE.name:
            self._stall_ages.append(point)
        elif point.metric == metric.KV_USAGE.name:
            if (point.attributes.text(attr.TIER), point.attributes.text(attr.KV_STATE)) == ("device", "active"):
                self._gauges.active_blocks.append((point.time, point.engine, round(point.value)))
        elif point.metric == metric.REQUEST_ACTIVE.name:
            by_state = {"waiting": self._gauges.waiting_requests, "running": self._gauges.running_requests}
            if (state := point.attributes.text(attr.REQUEST_STATE)) in by_state:
                by_state[state].append((point.time, point.engine, round(point.value)))

    def add_span(self, found: Span) -> None:
        # An exporter that retries sends a span twice, and so does a file that is there plain and zipped.
        take = self._takers.get(found.name)
        if take and self._seen.add(hash((found.trace_id, found.span_id, found.start))):
            if found.is_cut:
                self.cut_spans += 1
            if found.start < self.first_time:
                self.first_time = found.start
            if found.attributes:
                self._note_engine(found)
            take(found)

    def add_description(self, found: Span) -> None:
        """A span that says what an engine is like, from any time. It is not among the things that happened."""
        self._note_engine(found)
        self._descriptions.append(found)

    def descriptions(self, *names: str) -> list[Span]:
        """Spans of these names, with those from outside a window. The newest is last."""
        found = [*(each for each in self._descriptions if each.name in names), *self.spans(*names)]
        return sorted(found, key=lambda each: (each.start, each.end))

    def finish(self) -> None:
        self.has_spans, self._seen = bool(self._seen), Identities()
        self.totals.finish()
        self.steps.sort(key=attrgetter("start"))
        for timed in self._gauges:
            timed.sort(key=itemgetter(0))
        for spans in self._spans.values():
            spans.sort(key=lambda each: (each.start, each.end))
        self._drop_stand_in_engines()
        self._describe_engines()

    def _drop_stand_in_engines(self) -> None:
        """A compile outside any engine is labelled as torch's, with no index. Beside a real engine that is no other."""
        real = {key.launch for key in self.engines if key.number is not None}
        for key in [each for each in self.engines if each.number is None and each.launch in real]:
            if self.engines[key].name == "torch":
                del self.engines[key]

    def _describe_engines(self) -> None:
        for each in self.descriptions(span.STARTUP):
            if engine := self.engines.get(each.engine):
                engine.version = each.attributes.text(attr.ENGINE_VERSION)
                engine.settings = each.attributes.texts(attr.ENGINE_SETTINGS)
        for each in self.descriptions(span.KV_CACHE_INIT):
            if (engine := self.engines.get(each.engine)) and (blocks := each.attributes.integer(attr.KV_BLOCKS)):
                engine.layout, engine.device_blocks = each, blocks
        for each in self.descriptions(span.KV_CACHE_INIT, span.SCHEDULER_INIT):
            if engine := self.engines.get(each.engine):
                engine.host_blocks = each.attributes.integer(attr.HOST_BLOCKS) or engine.host_blocks
        for each in self.descriptions(span.COST_MODEL):
            if engine := self.engines.get(each.engine):
                engine.cost = cost_curve.of(each) or engine.cost
        for point in self.totals.series(metric.KV_LIMIT):
            tier = point.attributes.text(attr.TIER)
            if (engine := self.engines.get(point.engine)) and tier in ("device", "host"):
                setattr(engine, f"{tier}_blocks", round(point.value))
        for key, engine in self.engines.items():
            engine.reserved_blocks = self.metered.reserved_blocks(key) or int(engine.name == "vllm")  # its null block

    @property
    def run_count(self) -> int:
        """Files of one run share its launches."""
        runs: list[set[int]] = []
        for launches in filter(None, self.launches_by_input):
            runs = [each for each in runs if not each & launches] + [
                launches.union(*(each for each in runs if each & launches))
            ]
        return len(runs)

    def spans(self, *names: str) -> list[Span]:
        return [each for name in names for each in self._spans[name]]

    @cached_property
    def requests(self) -> list[Request]:
        found = halves.joined(self._requests.by_arrival())
        window_edges.mark(found, self.window_starts, self.still_open)
        return found

    @cached_property
    def requests_by_id(self) -> dict[str, Request]:
        return {it.id: each for each in self.requests for it in (each, each.prefill_half) if it}

    @cached_property
    def requests_by_response(self) -> dict[str, Request]:
        """The one with the longest prompt, by the id of each response."""
        return {
            each.response_id or each.id: each for each in sorted(self.requests, key=lambda it: it.input_tokens or 0)
        }

    @cached_property
    def interfering_work(self) -> str | None:
        return main_work(delay for each in self.requests for delay in each.delayed_by)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The engines' settings, without those on which they differ."""
        values: dict[str, set[str]] = {}
        for name, _, value in (it.partition("=") for each in self.engines.values() for it in each.settings):
            values.setdefault(name, set()).add(value)
        return {name: found.pop() for name, found in values.items() if len(found) == 1}

    @cached_property
    def preemption_causes(self) -> Counter[str]:
        return Counter(map(_preemption_cause, self.spans(span.PREEMPTION)))

    @cached_property
    def preemption_causes_by_id(self) -> dict[str | None, Counter[str]]:
        causes: dict[str | None, Counter[str]] = {}
        for each in self.spans(span.PREEMPTION):
            causes.setdefault(each.attributes.text(attr.REQUEST_ID), Counter())[_preemption_cause(each)] += 1
        return causes

    @property
    def may_be_sample(self) -> bool:
        """There are no metrics to say how many requests these spans stand for."""
        return bool(self.is_excerpt or self.counted_spans) and not self.metered.has_requests

    @cached_property
    def compiles(self) -> list[Span]:
        return compiles.without_notices_of_finished(self.spans(span.COMPILE, span.COMPILE_RUNNING))

    def compiles_in(self, stage: str) -> list[Span]:
        return [each for each in self.compiles if compiles.stage(each) == stage]

    @cached_property
    def stalls(self) -> list[Span]:
        return stalls.whole(self.spans(span.STALL), self._stall_ages)

    @cached_property
    def startups(self) -> list[startup_time.Startup]:
        return startup_time.startups(self.spans(span.STARTUP), self.spans(*startup_time.WORK))

    @cached_property
    def census(self) -> Census:
        return Census(self.requests, self.requests_by_id, self.totals)

    @cached_property
    def latency(self) -> Latency:
        return Latency(self.requests, self.census, self.totals)

    @cached_property
    def traffic(self) -> Traffic:
        since = min(self.counted_since, default=0)
        return Traffic(self.requests, self.steps, self.census, self.totals, self.first_clock_steps, since)

    @cached_property
    def incidents(self) -> Incidents:
        traced = self.requests, self._spans, self.compiles, self.stalls, self.failed_steps
        return Incidents(*traced, self._longest_retention, self.census, self.totals)

    @cached_property
    def metered(self) -> Metered:
        return Metered(self.totals)

    @cached_property
    def prefix_cache(self) -> PrefixCache | None:
        return prefix_cache.of(self.totals)

    @cached_property
    def outputs(self) -> Outputs:
        return Outputs(self.requests, self.spans(span.SPECULATION), self.traffic.tokens("output"), self.totals)

    @cached_property
    def waste(self) -> Waste:
        return Waste(self.requests, self.totals)

    @cached_property
    def ranks(self) -> list[ranks.Rank]:
        return ranks.of(self.totals)

    @cached_property
    def imbalance(self) -> Imbalance:
        models = {key: (each.name, each.model) for key, each in self.engines.items()}
        found = replicas.of(models, self.ranks, self.descriptions(span.STARTUP), self.metered, self.totals)
        return Imbalance(self.ranks, self.waste, replicas.uneven(found, self._gauges), self.traffic.seconds_by_part)

    def load_over_time(self, origin: int, length: float) -> dict[str, Any]:
        pauses = throughput.pauses(self.steps, [*self.compiles, *self.stalls, *self.spans(span.SLOWDOWN)])
        return over_time.build(self.requests, self.census.is_all_traced, self._gauges, pauses, origin, length)

    @property
    def pool_readings(self) -> Sequence[tuple[int, EngineKey, int]]:
        """Each engine's own count of its device blocks in use, from steps and metrics, in order of time."""
        return self._gauges.active_blocks

    @property
    def memory_preemptions(self) -> list[Span]:
        return [each for each in self.spans(span.PREEMPTION) if _preemption_cause(each) == "memory"]

    @property
    def ended_steps(self) -> list[Step]:
        """The traced steps, less those that failed, whose spans do not give the time of a step."""
        failed = {each.start for each in self.failed_steps}
        return [each for each in self.steps if each.start not in failed]

    @cached_property
    def largest_prefill_step(self) -> int:
        """The most tokens that a traced step with a prefill had."""
        return max((each.tokens for each in self.steps if each.kind == "prefill"), default=0)

    @cached_property
    def batch_that_fits(self) -> int | None:
        """A number of requests that the pool still had room for at nine in ten of the preemptions for memory."""
        steps = {(each.engine, each.attributes.integer(attr.STEP_NUMBER)) for each in self.memory_preemptions}
        sizes = sorted(
            each.batch_size for each in self.steps if each.batch_size and (each.engine, each.number) in steps
        )
        return sizes[len(sizes) // 10] if sizes else None

    @property
    def request_count(self) -> int:
        return self.census.total

    @property
    def step_count(self) -> int:
        return self.traffic.step_count

    @property
    def has_work(self) -> bool:
        """Whether any request or step was recorded."""
        return bool(self.request_count or self.step_count or self.steps)

    def _note_engine(self, found: Span | Point) -> None:
        if (name := found.attributes.get(attr.ENGINE_NAME)) is None:
            return
        if self.launches_by_input:
            self.launches_by_input[-1].add(found.launch)
        if found.engine not in self.engines and name and type(name) is str:
            self.engines[found.engine] = Engine(name, found.attributes.text(attr.MODEL) or "unknown")

    def _keep(self, found: Span) -> None:
        # Thousands of these may be kept, with the same keys and often the same stack.
        found.attributes = Attributes(
            {sys.intern(key): sys.intern(it) if type(it) is str else it for key, it in found.attributes.items()}
        )
        self._spans[found.name].append(found)

    def _add_preemption(self, found: Span) -> None:
        """There can be one for every request, and nothing names them."""
        found.name, found.trace_id, found.span_id, found.parent_id = span.PREEMPTION, "", "", ""
        self._keep(found)

    def _add_step(self, found: Span) -> None:
        number = found.attributes.integer
        if attr.ERROR_TYPE in found.attributes:
            self.failed_steps.append(found)
        kind = "compile" if number(attr.COMPILE_COUNT) else "prefill" if number(attr.PREFILL_TOKENS) else "decode"
        work = number(attr.BATCH_SIZE), kind, number(attr.BATCH_TOKENS) or 0
        is_typical = found.attributes.text(attr.STEP_KEPT) in ("sample", "all")
        self.steps.append(Step(found.start, found.seconds, number(attr.STEP_NUMBER), *work, is_typical, found.engine))
        if self._has_details and (blocks := number(attr.ACTIVE_BLOCKS)) is not None:
            self._gauges.active_blocks.append((found.end, found.engine, blocks))


def _preemption_cause(event: Span) -> str:
    return event.attributes.text(attr.PREEMPTION_CAUSE) or "memory"
