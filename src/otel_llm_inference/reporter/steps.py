"""One engine's forward steps: all of them in metrics, the telling ones as spans."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from otel_llm_inference import facts, ids
from otel_llm_inference.facts import AttributeValue
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.reporter import ranks, step_sampler, text
from otel_llm_inference.reporter.buckets import Coverage
from otel_llm_inference.reporter.compile_wait import CompileWait
from otel_llm_inference.reporter.engine import Engine
from otel_llm_inference.reporter.metrics import Metrics, Reading
from otel_llm_inference.reporter.spans import UNFINISHED, Spans
from otel_llm_inference.reporter.step_sampler import Outliers, RateCap
from otel_llm_inference.schema import attr, metric, span

ID_LIST_CHARACTERS = 6000
MOST_IN_FLIGHT = 64
PREEMPTIONS_A_SECOND = 200
RANKS_WAIT_NS = 1_000_000_000
RECENT_STEPS = 8


@dataclass
class Step:
    scheduled: facts.StepScheduled
    time: int
    requests: tuple[str, ...]
    start: int | None = None
    end: int = 0
    error: Sequence[str] | None = None
    compiles: int = 0
    incident: str | None = None  # stall or crash
    returned: dict[int, int] = field(default_factory=dict)  # rank -> its time
    wait: CompileWait | None = None
    buckets: Sequence[facts.BucketUse] = ()

    @property
    def tokens(self) -> int:
        return (self.scheduled.prefill_tokens or 0) + (self.scheduled.decode_tokens or 0)

    @property
    def is_plain(self) -> bool:
        return self.scheduled.prefill_tokens is None

    def describe(self) -> dict[str, AttributeValue]:
        size: dict[str, AttributeValue] = {} if self.scheduled.size is None else {attr.BATCH_SIZE: self.scheduled.size}
        return size if self.is_plain else {**size, attr.BATCH_TOKENS: self.tokens, **id_list(self.requests)}


@dataclass
class Preemption:
    fact: facts.RequestPreempted
    time: int
    request_trace: SpanIds | None
    attributes: dict[str, AttributeValue] = field(init=False)
    batch_size_before: int = 0
    is_linked: bool = False
    was_dropped: bool = False

    def __post_init__(self) -> None:
        fact = self.fact
        self.ids = ids.child_of(ids.of_step(fact.engine, fact.step))
        self.attributes = {
            attr.STEP_NUMBER: fact.step,
            attr.PREEMPTION_MODE: fact.mode,
            attr.TOKENS_LOST: fact.computed_tokens if fact.mode == "recompute" else 0,
        }
        if fact.blocks is not None:
            self.attributes[attr.BLOCKS_RELEASED] = fact.blocks
        if fact.largest_holder is not None and fact.largest_holder_blocks is not None:
            self.attributes[attr.LARGEST_HOLDER] = text.name(fact.largest_holder)
            self.attributes[attr.LARGEST_HOLDER_BLOCKS] = fact.largest_holder_blocks


def id_list(requests: Sequence[str]) -> dict[str, AttributeValue]:
    listed: list[str] = []
    room = ID_LIST_CHARACTERS
    for request in map(text.name, requests):
        room -= len(request.encode()) + 4  # with its framing in OTLP
        if room < 0:
            return {attr.REQUEST_IDS: listed, attr.REQUEST_IDS_OMITTED: len(requests) - len(listed)}
        listed.append(request)
    return {attr.REQUEST_IDS: listed}


class Steps:
    def __init__(self, engine: Engine, mode: str, spans: Spans, metrics: Metrics) -> None:
        self._engine = engine
        self._mode = mode
        self.sends_spans = mode != "none"
        self._spans = spans
        self._metrics = metrics
        self.number = 0
        self.batch: dict[str, None] = {}
        self.in_flight: dict[int, Step] = {}
        self.queues: facts.QueuesChanged | None = None
        self.last_progress = self.has_had_work_since = 0
        self.failed: Step | None = None  # unless a later step has gone well
        self.workers_are_heard = True  # of the last step that completed
        # Only one rank answers the scheduler, so a step can complete before the slowest has returned.
        self._completed: dict[int, tuple[Step, int]] = {}
        self._unsent: deque[tuple[Step, int, int]] = deque(maxlen=RECENT_STEPS)
        self._requests: tuple[str, ...] = ()
        self._preemptions: list[Preemption] = []
        self._recent_preemptions: deque[Preemption] = deque()
        self.coverage = Coverage(engine, metrics)
        self._outliers = Outliers()
        self._sample_cap = RateCap(step_sampler.SAMPLES_A_SECOND)
        self._telling_cap = RateCap(step_sampler.TELLING_A_SECOND)
        self._preemption_cap = RateCap(PREEMPTIONS_A_SECOND)
        metrics.observe(self._observe)

    @property
    def last_failure(self) -> str | None:
        return self.failed.error[0] if self.failed and self.failed.error else None

    def scheduled(self, fact: facts.StepScheduled, time: int) -> None:
        if fact.joined or fact.left:
            for request in fact.left:
                self.batch.pop(request, None)
            self.batch.update(dict.fromkeys(sorted(fact.joined)))
            self._requests = tuple(self.batch)
        self.number = fact.number
        # After a gap the members are not known until the scheduler restates them.
        self.in_flight[fact.number] = Step(fact, time, self._requests if len(self.batch) == fact.size else ())
        if len(self.in_flight) > MOST_IN_FLIGHT:
            self._finish(self.in_flight.pop(next(iter(self.in_flight))), None)
        if fact.size is not None:
            self._metrics.record(metric.STEP_REQUESTS, self._engine.labels, fact.size)
        for phase, tokens in ("prefill", fact.prefill_tokens), ("decode", fact.decode_tokens):
            if tokens is not None:
                self._metrics.add(metric.STEP_TOKENS, self._engine.labelled((attr.PHASE, phase)), tokens)

    def executed(self, fact: facts.StepExecuted) -> None:
        if step := self.in_flight.get(fact.number) or self._completed.get(fact.number, (None,))[0]:
            step.start = fact.start if step.start is None else min(step.start, fact.start)
            step.end = max(step.end, fact.end)
            step.returned[fact.rank] = fact.end - fact.start
            if fact.buckets and not step.buckets:  # every rank pads alike
                step.buckets = fact.buckets
                self.coverage.used(fact.buckets)
            if fact.error is not None or step.is_plain:
                step.error, self.last_progress = fact.error, fact.end
                self.failed = (self.failed or step) if fact.error else None
                self._completed.pop(fact.number, None)
                self._finish(self.in_flight.pop(fact.number, step), fact.end)
            elif step.returned.keys() >= self._engine.ranks.keys():
                self.last_progress = max(self.last_progress, fact.end)
                if completed := self._completed.pop(fact.number, None):
                    self._finish(*completed)
        elif self.failed and self.failed.scheduled.number == fact.number:
            self.failed.returned[fact.rank] = fact.end - fact.start

    def completed(self, number: int, time: int) -> None:
        self.last_progress = time
        if step := self.in_flight.pop(number, None):
            self.workers_are_heard = bool(step.returned)
            if self.failed and self.failed.scheduled.number < number:  # workers run ahead of the scheduler
                self.failed = None
            if step.returned and self._engine.ranks.keys() - step.returned:
                self._completed[number] = step, time
            else:
                self._finish(step, time)

    def stop_waiting_for_ranks(self, time: float = math.inf) -> None:
        for number in [number for number, (_, since) in self._completed.items() if time - since > RANKS_WAIT_NS]:
            self._finish(*self._completed.pop(number))

    def preempted(self, preemption: Preemption) -> None:
        preemption.batch_size_before = len(self.batch)
        self._preemptions.append(preemption)
        self._recent_preemptions.append(preemption)
        while self._recent_preemptions[0].fact.step < preemption.fact.step - 2 * RECENT_STEPS:
            self._recent_preemptions.popleft()
        self._metrics.add(metric.PREEMPTIONS, self._engine.labelled((attr.PREEMPTION_MODE, preemption.fact.mode)))

    def preemptions_shortly_before(self, number: int) -> list[Preemption]:
        return [each for each in self._recent_preemptions if 0 <= number - each.fact.step <= RECENT_STEPS]

    def queues_changed(self, fact: facts.QueuesChanged, time: int) -> None:
        if not (self.queues and self.queues.has_work):
            self.has_had_work_since = time
        if self.queues is None:
            for mode in ("recompute",) if fact.swapped is None else ("recompute", "swap"):
                self._metrics.add(metric.PREEMPTIONS, self._engine.labelled((attr.PREEMPTION_MODE, mode)), 0)
        self.queues = fact

    def forget_batch(self) -> None:
        self.batch, self._requests = {}, ()

    def crashed(self, fatal: Step | None, error: Sequence[str], time: int) -> None:
        """Send the last steps that sampling left out, and close the fatal one and any after it as errors."""
        self.stop_waiting_for_ranks()
        while self._unsent and self.sends_spans:
            self._send(*self._unsent.popleft(), "crash")
        for number, step in list(self.in_flight.items()):
            if fatal is not None and number >= fatal.scheduled.number:
                step.error, step.end = error, time
            step.incident = "crash"
            self._finish(self.in_flight.pop(number), time)

    def close(self, time: int) -> None:
        self.stop_waiting_for_ranks()
        for number, step in list(self.in_flight.items()):
            if step.start is None and step.compiles:
                step.error = UNFINISHED
            self._finish(self.in_flight.pop(number), time if step.error else None)
        self._send_preemptions(self.number + 1, None)

    def _finish(self, step: Step, completion: int | None) -> None:
        number = step.scheduled.number
        if step.start is not None:
            start, end = step.start, step.end
        elif completion is not None:  # no worker on this host: the scheduler's wait stands in
            start, end = step.time, completion
        else:
            return
        kept = self._reason_to_keep(step, end - start, end)
        step_ids = ids.of_step(self._engine.key, number) if kept else None
        self._metrics.record(metric.STEP_DURATION, self._engine.labels, (end - start) / 1e9, step_ids)
        if kept:
            self._send(step, start, end, kept)
        else:
            self._unsent.append((step, start, end))
        if self._preemptions:
            self._send_preemptions(number, step_ids)

    def _send(self, step: Step, start: int, end: int, kept: str) -> None:
        scheduled = step.scheduled
        attributes = self._engine.attributes | step.describe() | ranks.describe(step.returned)
        attributes |= {attr.STEP_NUMBER: scheduled.number, attr.STEP_KEPT: kept}
        if scheduled.prefill_tokens is not None and scheduled.decode_tokens is not None:
            attributes[attr.PREFILL_TOKENS] = scheduled.prefill_tokens
            attributes[attr.DECODE_TOKENS] = scheduled.decode_tokens
        if step.compiles:
            attributes[attr.COMPILE_COUNT] = step.compiles
        if any(shape for _, shape, _, _ in step.buckets):
            attributes[attr.PADDING_TOKENS] = sum(tokens for *_, tokens in step.buckets)
        if padded_size := sum(size or 0 for _, _, size, _ in step.buckets):
            attributes[attr.PADDED_SIZE] = padded_size
        self._spans.send(
            span.STEP, ids.of_step(self._engine.key, scheduled.number), None, start, end, attributes, step.error
        )

    def _reason_to_keep(self, step: Step, duration: int, time: int) -> str | None:
        if not self.sends_spans:
            return None
        scheduled = step.scheduled
        is_outlier = self._outliers.includes(step.tokens or scheduled.size or 0, duration)
        if step.compiles or step.incident:  # never capped, since other spans point to it
            return "error" if step.error else "compile" if step.compiles else step.incident
        preempted = self._preemptions and self._preemptions[0].fact.step <= scheduled.number
        telling = "error" if step.error else "preemption" if preempted else "outlier" if is_outlier else None
        if self._mode == "all":
            return telling or "all"
        if telling is None:
            return "sample" if self._sample_cap.allows(time) else None
        if self._telling_cap.allows(time):
            return telling
        self._metrics.dropped("rate_cap")
        return None

    def _send_preemptions(self, number: int, step_ids: SpanIds | None) -> None:
        while self._preemptions and self._preemptions[0].fact.step <= number:
            each = self._preemptions.pop(0)
            if not each.is_linked and not self._preemption_cap.allows(each.time):
                each.was_dropped = True
                self._metrics.dropped("rate_cap")
                continue
            attributes = self._engine.attributes | each.attributes | {attr.REQUEST_ID: text.name(each.fact.request)}
            self._spans.send(
                span.PREEMPTION,
                each.ids,
                step_ids.span_id if step_ids and step_ids.trace_id == each.ids.trace_id else None,
                each.time,
                each.time,
                attributes,
                links=[each.request_trace] if each.request_trace else [],
            )

    def _observe(self) -> Iterator[Reading]:
        if self.queues is not None and not self._engine.is_replaced:
            for state in "running", "waiting", "swapped":
                if (count := getattr(self.queues, state)) is not None:
                    yield metric.REQUEST_ACTIVE, self._engine.labelled((attr.REQUEST_STATE, state)), count
