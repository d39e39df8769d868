"""One request's story, put together from the front end's facts and the scheduler's."""

from typing import NamedTuple

from otel_llm_inference import ids
from otel_llm_inference.exporter import text
from otel_llm_inference.exporter.compile_wait import CompileWait
from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.occupancy import Occupancy
from otel_llm_inference.exporter.spans import Sampled, Spans
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import Attributes, AttributeValue
from otel_llm_inference.schema import attr, span

MOST_STRETCHES = 256


class Stretch(NamedTuple):
    name: str
    start: int
    end: int
    attributes: Attributes
    links: tuple[SpanIds, ...] = ()


class Request:
    def __init__(self, id: str, engine: Engine, arrival: int, trace: Sampled | None) -> None:
        self.id = id
        self.engine = engine
        self.arrival = arrival
        self.trace = trace
        self.client_id: str | None = None
        self.operation: str | None = None
        self.queued: events.RequestQueued | None = None
        self.answered: events.RequestAnswered | None = None
        self.measured: events.RequestMeasured | None = None
        self.finished: events.RequestFinished | None = None
        self.end: int | None = None
        self.first_token: int | None = None
        self.last_token: int | None = None
        self.first_step: int | None = None
        self.last_step: int | None = None
        self.cached_tokens = self.resumed_tokens = self.recomputed_tokens = self.preemptions = 0
        self.incomplete = self.is_sent = False
        self.occupancy = Occupancy()
        self.omitted_stretches = 0
        self.stretch = Stretch(span.REQUEST_QUEUE, arrival, arrival, {})
        self._stretches: list[Stretch] = []
        self._waits: list[CompileWait] = []
        self._most_computed = 0
        self._resumed_from: int | None = None

    @property
    def ids(self) -> SpanIds | None:
        return self.trace.ids if self.trace else None

    def enter(self, name: str, time: int, attributes: Attributes | None = None) -> None:
        self.add_stretch(self.stretch._replace(end=time))
        self.stretch = Stretch(name, time, time, attributes or {})

    def add_stretch(self, stretch: Stretch) -> None:
        if self.trace is None:
            return
        if len(self._stretches) < MOST_STRETCHES:
            self._stretches.append(stretch)
        else:
            self.omitted_stretches += 1

    def add_wait(self, wait: CompileWait) -> None:
        if self.trace is not None:
            self._waits.append(wait)

    def _settle_waits(self, end: int) -> float:
        """Turn the waits into stretches, and return their seconds."""
        total = 0
        for wait in self._waits:
            if times := wait.until(end):
                total += sum(stop - start for start, stop in times)
                attributes = {attr.STEP_NUMBER: wait.step, attr.COMPILE_COUNT: len(wait.compiles)}
                self.add_stretch(Stretch(span.REQUEST_COMPILE_WAIT, times[0][0], times[-1][1], attributes, wait.links))
        return total / 1e9

    def resume(self, cached_tokens: int) -> None:
        self.resumed_tokens += cached_tokens
        self._resumed_from = cached_tokens

    def stop_computing(self, computed_tokens: int) -> int:
        """Return how many tokens it has computed for a second time since it last resumed."""
        again = 0
        if self._resumed_from is not None:
            again = max(0, min(computed_tokens, self._most_computed) - self._resumed_from)
        self._most_computed, self._resumed_from = max(self._most_computed, computed_tokens), None
        self.recomputed_tokens += again
        return again

    @property
    def reason(self) -> str | None:
        ending = self.answered or self.finished
        return ending.reason if ending else None

    @property
    def error_type(self) -> str | None:
        if self.answered and self.answered.error_type:
            return self.answered.error_type
        return {None: "unfinished", "error": "engine_error"}.get(self.reason)

    @property
    def was_refused(self) -> bool:
        return self.queued is None and self.answered is not None and self.answered.is_refusal

    @property
    def was_given_up(self) -> bool:
        return self.answered is not None and self.answered.reason == "abort"

    @property
    def is_session(self) -> bool:
        """Its scheduler knows one chunk at a time, and takes its end for an abort."""
        return self.queued is not None and self.queued.is_session

    @property
    def input_tokens(self) -> int | None:
        if self.answered and self.answered.input_tokens is not None:
            return self.answered.input_tokens
        return self.queued.prompt_tokens if self.queued and not self.is_session else None

    @property
    def output_tokens(self) -> int | None:
        if self.answered and self.answered.output_tokens is not None:
            return self.answered.output_tokens
        return self.finished.output_tokens if self.finished and not self.is_session else None

    def send(self, spans: Spans, end: int) -> None:
        self.is_sent = True
        if self.trace is None:
            return
        parent, state = self.trace.ids, self.trace.state
        error = (self.error_type, "") if self.error_type else None
        spans.send(
            span.REQUEST, parent, self.trace.parent_id, self.arrival, end, self._attributes(end), error, (), state
        )
        if self.queued is None:
            return  # the scheduler is on another host, or never got it
        for name, start, stop, attributes, links in [*self._stretches, self.stretch._replace(end=end)]:
            only_token_ended_it = name == span.REQUEST_DECODE and self.output_tokens == 1
            if start < end and not only_token_ended_it:
                child = ids.child_of(parent)
                spans.send(name, child, parent.span_id, start, min(stop, end), attributes, None, links, state)

    def _attributes(self, end: int) -> dict[str, AttributeValue]:
        reason = None if self.is_session and self.answered is None else self.reason
        known: dict[str, AttributeValue | None] = {
            attr.REQUEST_ID: text.name(self.id),
            attr.PROVIDER: self.engine.name,
            attr.RESPONSE_ID: self.client_id and text.name(self.client_id),
            attr.FINISH_REASONS: reason and [reason],
            attr.OPERATION: self.operation,
            attr.INPUT_TOKENS: self.input_tokens,
            attr.OUTPUT_TOKENS: self.output_tokens,
            attr.FIRST_STEP: self.first_step,
            attr.LAST_STEP: self.last_step,
            attr.INCOMPLETE: self.incomplete or None,
        }
        if self.queued is not None:
            known |= {
                attr.MAX_TOKENS: None if self.is_session else self.queued.max_tokens,
                attr.CACHED_TOKENS: self.cached_tokens,
                attr.RESUMED_TOKENS: self.resumed_tokens,
                attr.RECOMPUTED_TOKENS: self.recomputed_tokens,
                attr.PREEMPTIONS: self.preemptions,
                attr.COMPILE_WAIT_SECONDS: self._settle_waits(end),
                **self._block_attributes(end),
            }
        if self.measured is not None:
            known |= {
                attr.INPUT_TOKENS: self.measured.prompt_tokens,
                attr.DEVICE_BYTES_PEAK: self.measured.device_bytes,
                attr.HOST_BYTES_PEAK: self.measured.host_bytes,
            }
        return self.engine.attributes | {key: value for key, value in known.items() if value is not None}

    def _block_attributes(self, end: int) -> dict[str, AttributeValue | None]:
        held, block_bytes = self.occupancy, self.engine.block_bytes
        known: dict[str, AttributeValue | None] = {}
        if "device" in self.engine.tiers:
            known |= {
                attr.DEVICE_BLOCKS_PEAK: held.device_peak,
                attr.DEVICE_BYTES_PEAK: block_bytes and held.device_peak * block_bytes,
                attr.SHARED_BLOCKS_PEAK: held.shared_peak,
                attr.BLOCK_SECONDS: held.block_seconds(end),
                attr.TIMELINE_SECONDS: [round((min(p.time, end) - self.arrival) / 1e9, 6) for p in held.points] or None,
                attr.TIMELINE_DEVICE: [point.device for point in held.points] or None,
                attr.TIMELINE_SHARED: [point.shared for point in held.points] or None,
            }
        if "host" in self.engine.tiers:
            known |= {
                attr.HOST_BLOCKS_PEAK: held.host_peak,
                attr.HOST_BYTES_PEAK: block_bytes and held.host_peak * block_bytes,
                attr.TIMELINE_HOST: [point.host for point in held.points] or None,
            }
        return known
