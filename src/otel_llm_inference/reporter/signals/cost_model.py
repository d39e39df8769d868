"""An engine's cost model as a span, so that a recording keeps it."""

from collections.abc import Iterable

from otel_llm_inference import ids
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Priority
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.schema import attr, span
from otel_llm_inference.state.engine import Engine

INTERVAL_NS = 600_000_000_000
# A window of the history should have a curve that knows its steps, even in an engine's first minute.
FIRST_KEPT_NS, MAX_KEPT_NS = 2_000_000_000, 20_000_000_000
MIN_STEPS = 100
MIN_LEARNT_STEPS = 30  # among those. The model learns nothing from a slowdown, which on a busy host is most of a run


class CostModelSpans:
    """Sends the curve now and then, since an engine that is killed with its reporter has no end at which to."""

    def __init__(self, engine: Engine, spans: Spans) -> None:
        self._engine, self._spans = engine, spans
        self._sent_at = self._last_step_end = self._keep_at = self._steps = 0
        self._kept_every = FIRST_KEPT_NS

    def step_ended(self, end: int) -> None:
        self._last_step_end, self._sent_at = end, self._sent_at or end
        self._steps += 1
        if end - self._sent_at >= INTERVAL_NS:
            self.send()
        elif end >= self._keep_at and self._spans.history and (known := self._attributes()):
            self._keep_at, self._kept_every = end + self._kept_every, min(MAX_KEPT_NS, 2 * self._kept_every)
            made = [Span(span.COST_MODEL, *ids.new_trace(), None, end, end, known)]
            self._spans.keep(1, lambda: made, Priority.INCIDENT)

    def send(self) -> None:
        end = self._last_step_end
        is_due, self._sent_at = end > self._sent_at, end
        if is_due and (known := self._attributes()):
            self._spans.send(span.COST_MODEL, ids.new_trace(), None, end, end, known)

    def _attributes(self) -> dict[str, AttributeValue] | None:
        cost = self._engine.slowdowns.cost
        if self._steps < MIN_STEPS or cost.steps < MIN_LEARNT_STEPS or (curve := cost.final_curve()) is None:
            return None
        return self._engine.attributes | {
            attr.COST_TOKENS: _rounded(curve.tokens),
            attr.COST_SECONDS: _rounded(each / 1e9 for each in curve.times),
            attr.COST_TERMS: list(curve.prices),
            attr.COST_PRICES: _rounded(each / 1e9 for each in curve.prices.values()),
            attr.COST_MOST: _rounded(curve.most[name] for name in curve.prices),
            attr.COST_ERROR: round(curve.error, 4),
            attr.COST_STEPS: cost.steps,
        }


def _rounded(numbers: Iterable[float]) -> list[float]:
    return [float(f"{each:.6g}") for each in numbers]
