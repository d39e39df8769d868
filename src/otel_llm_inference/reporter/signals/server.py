"""What an API server does with no engine: its event loop's lag, and the requests that end before an engine has them."""

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.reporter.otel.span_queue import Priority
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import request_time
from otel_llm_inference.reporter.signals.requests import RequestSignals
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.state.engine import Labels
from otel_llm_inference.state.launch import Launch


class Server:
    """The signals of an API server's own work."""

    def __init__(
        self, launch: Launch, spans: Spans, metrics: Metrics, requests: RequestSignals, keeps_failures: bool
    ) -> None:
        self._outcomes, self._tenants = requests.outcomes, requests.tenants
        self._keeps_failures = keeps_failures
        self._launch = launch
        self._spans = spans
        self._metrics = metrics

    def lagged(self, event: events.LoopLagged) -> None:
        if engine := self._launch.served_by(event.engine):
            for lag in event.lags:
                self._metrics.record(metric.LOOP_LAG, engine.labels, lag / 1e9)

    def rejected(self, event: events.RequestRejected, time: int, pid: int) -> None:
        engine, seconds = self._launch.served_by(event.engine), (time - event.arrival) / 1e9
        own: Labels = engine.labels if engine and self._is_for_one_model(event) else ()
        labels: Labels = (*own, (attr.PROVIDER, engine.seen.name)) if engine else ()
        labels += ((attr.OPERATION, event.operation),)
        if event.status is None:
            spent = request_time.parts_at_server(seconds, event.thread_waits)
            self._outcomes.left_at_server(own, event.arrival, time, spent)
        else:
            labels += ((attr.ERROR_TYPE, str(event.status)),)
        if engine:
            self._tenants.rejected(engine.labels, event.tenant, time)
        trace = self._spans.sample(span.REQUEST, event.trace_headers, is_wanted=self._keeps_failures)
        self._metrics.record(metric.REQUEST_DURATION, labels, seconds, trace.ids if trace else None)
        if trace or self._spans.history:
            own_ids = trace or self._spans.unsampled(event.trace_headers)
            known = dict(labels) | _describe(event, own_ids.ids.span_id, seconds)
            ends, message = (event.arrival, time), f"rejected with HTTP {event.status}" if event.status else None
            made = [
                Span(span.REQUEST, *own_ids.ids, own_ids.parent_id, *ends, known, message, own_ids.links, own_ids.state)
            ]
            # A flood of bad requests must not push steps and the engine's own failures out of the queue.
            (self._spans.send_later if trace else self._spans.keep)(1, lambda: made, Priority.ORDINARY)

    def _is_for_one_model(self, event: events.RequestRejected) -> bool:
        """Whether it names its engine, or there is only one model that it can have meant."""
        engines = self._launch.engines
        return event.engine in engines or len({dict(each.labels).get(attr.MODEL) for each in engines.values()}) == 1


def _describe(event: events.RequestRejected, span_id: int, seconds: float) -> dict[str, AttributeValue]:
    name = event.client_id or f"{'rejected' if event.status else 'abandoned'}-{span_id:016x}"
    known: dict[str, AttributeValue] = {attr.REQUEST_ID: text.name(name)}
    if event.tenant:
        known[attr.TENANT] = text.name(event.tenant)
    if event.status is None:
        known |= {attr.FINISH_REASONS: ("abort",), **request_time.describe_at_server(seconds, event.thread_waits)}
        known |= {attr.LAG_BEFORE_SECONDS: event.lag_before / 1e9} if event.lag_before else {}
    return known
