"""One engine's preemptions. Each is sent when its step is, so that it can be that span's child."""

from collections import deque
from dataclasses import dataclass

from otel_llm_inference import ids, text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals.step_sampler import RateCap
from otel_llm_inference.schema import attr, span
from otel_llm_inference.state.engine import Engine

SPANS_A_SECOND = 200
RECENT_STEPS = 8


@dataclass
class Preemption:
    """One preemption, until its span is sent and no compile can link to it."""

    event: events.RequestPreempted
    time: int
    ids: SpanIds
    request_trace: SpanIds | None
    batch_size_before: int
    is_linked: bool = False
    was_dropped: bool = False


def describe(event: events.RequestPreempted) -> dict[str, AttributeValue]:
    known: dict[str, AttributeValue] = {
        attr.STEP_NUMBER: event.step,
        attr.PREEMPTION_MODE: event.mode,
        attr.PREEMPTION_CAUSE: event.cause,
        attr.TOKENS_LOST: event.computed_tokens if event.mode == "recompute" else 0,
    }
    if event.blocks is not None:
        known[attr.BLOCKS_RELEASED] = event.blocks
    if event.largest_holder is not None and event.largest_holder_blocks is not None:
        known[attr.LARGEST_HOLDER] = text.name(event.largest_holder)
        known[attr.LARGEST_HOLDER_BLOCKS] = event.largest_holder_blocks
    return known


class Preemptions:
    """The preemption spans of one engine."""

    def __init__(self, engine: Engine, spans: Spans, metrics: Metrics) -> None:
        self._engine = engine
        self._spans = spans
        self._metrics = metrics
        self._unsent: deque[Preemption] = deque()
        self._recent: deque[Preemption] = deque()
        self._cap = RateCap(SPANS_A_SECOND)

    def add(self, event: events.RequestPreempted, time: int, request_trace: SpanIds | None) -> None:
        own = ids.child_of(ids.of_step(event.engine, event.step))
        self._unsent.append(preemption := Preemption(event, time, own, request_trace, self._engine.steps.size))
        self._recent.append(preemption)
        while self._recent[0].event.step < event.step - 2 * RECENT_STEPS:
            self._recent.popleft()

    def shortly_before(self, step: int) -> list[Preemption]:
        return [each for each in self._recent if 0 <= step - each.event.step <= RECENT_STEPS]

    def are_due(self, step: int) -> bool:
        return bool(self._unsent) and self._unsent[0].event.step <= step

    def send_due(self, step: int, step_span: SpanIds | None) -> None:
        while self.are_due(step):
            each = self._unsent.popleft()
            if not each.is_linked and not self._cap.allows(each.time):
                each.was_dropped = True
                self._metrics.dropped("rate_cap")
                continue
            attributes = (
                self._engine.attributes | describe(each.event) | {attr.REQUEST_ID: text.name(each.event.request)}
            )
            parent_id = step_span.span_id if step_span and step_span.trace_id == each.ids.trace_id else None
            links = [each.request_trace] if each.request_trace else []
            self._spans.send(span.PREEMPTION, each.ids, parent_id, each.time, each.time, attributes, links=links)
