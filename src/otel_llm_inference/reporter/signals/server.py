"""What an API server does with no engine: its event loop's lag, and the requests that it rejects."""

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Priority
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.state.engine import Labels
from otel_llm_inference.state.launch import Launch


class Server:
    """The signals of an API server's own work."""

    def __init__(self, launch: Launch, spans: Spans, metrics: Metrics, keeps_failures: bool) -> None:
        self._keeps_failures = keeps_failures
        self._launch = launch
        self._spans = spans
        self._metrics = metrics

    def lagged(self, event: events.LoopLagged) -> None:
        if engine := self._launch.served_by(event.engine):
            for lag in event.lags:
                self._metrics.record(metric.LOOP_LAG, engine.labels, lag / 1e9)

    def rejected(self, event: events.RequestRejected, time: int, pid: int) -> None:
        engine, status = self._launch.served_by(event.engine), str(event.status)
        labels: Labels = (*engine.labels, (attr.PROVIDER, engine.seen.name)) if engine else ()
        labels += (attr.OPERATION, event.operation), (attr.ERROR_TYPE, status)
        trace = self._spans.sample(span.REQUEST, event.trace_headers, is_wanted=self._keeps_failures)
        self._metrics.record(
            metric.REQUEST_DURATION, labels, (time - event.arrival) / 1e9, trace.ids if trace else None
        )
        if trace is not None:
            known: dict[str, AttributeValue] = dict(labels)
            known[attr.REQUEST_ID] = text.name(event.client_id or f"rejected-{trace.ids.span_id:016x}")
            known |= {attr.TENANT: text.name(event.tenant)} if event.tenant else {}
            ends, message = (event.arrival, time), f"rejected with HTTP {status}"
            made = [Span(span.REQUEST, *trace.ids, trace.parent_id, *ends, known, message, trace.links, trace.state)]
            # A flood of bad requests must not push steps and the engine's own failures out of the queue.
            self._spans.send_later(1, lambda: made, Priority.ORDINARY)
