"""The spans about one engine's outputs: its speculation, and steps whose logits held NaNs."""

from collections.abc import Mapping

from otel_llm_inference import ids, text
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.schema import attr, span
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.speculation import Stretch
from otel_llm_inference.state.steps.step import Step

CORRUPTION_EVERY_NS = 10_000_000_000  # a broken model corrupts every new request, and their own spans say so
MAX_CORRUPTED_IDS = 32


class OutputSpans:
    """Sends one engine's `speculation` and `corrupted_output` spans."""

    def __init__(self, engine: Engine, spans: Spans) -> None:
        self._engine, self._spans = engine, spans
        self._next_corruption = 0

    def speculated(self, stretch: Stretch) -> None:
        known = self._engine.attributes | {
            attr.STEP_NUMBER: stretch.first_step,
            attr.SPECULATION_STEPS: stretch.steps,
            attr.SPECULATION_REQUESTS: stretch.requests,
            attr.SPECULATION_DECODES: stretch.decodes,
            attr.SPECULATION_DRAFTED: stretch.drafted,
            attr.SPECULATION_ACCEPTED: stretch.accepted,
        }
        if stretch.nanoseconds is not None:
            known[attr.SECONDS_WITH_DRAFTS] = stretch.nanoseconds[0] / 1e9
            known[attr.SECONDS_WITHOUT_DRAFTS] = stretch.nanoseconds[1] / 1e9
        self._spans.send(span.SPECULATION, ids.new_trace(), None, stretch.start, stretch.end, known)

    def corrupted(self, step: Step, nans: Mapping[str, int], time: int) -> None:
        if time < self._next_corruption:
            return
        self._next_corruption = time + CORRUPTION_EVERY_NS
        listed = [*nans][:MAX_CORRUPTED_IDS]
        known: dict[str, AttributeValue] = {
            **self._engine.attributes,
            **descriptions.of_batch(step),
            **descriptions.of_requests(self._engine, step.requests),
            attr.STEP_NUMBER: step.number,
            attr.PREFILL_TOKENS: step.workload.prefill_tokens,
            attr.CORRUPTED_REQUESTS: len(nans),
            attr.CORRUPTED_IDS: [*map(text.name, listed)],
            attr.CORRUPTED_NANS: [nans[id] for id in listed],
        }
        if step.workload.graph:
            known[attr.BUCKET_SHAPE] = step.workload.graph
        self._spans.send(span.CORRUPTED_OUTPUT, ids.new_trace(), None, step.time, time, known)
