"""Hands spans to the SDK: to an exporter other than OTLP's, or to a caller's own provider."""

from collections.abc import Iterable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Tracer, sampling
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_llm_inference import text
from otel_llm_inference.journal.events import Attributes
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup.sdk_setup import SdkChanged
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.schema import registry
from otel_llm_inference.version import __version__

_SCOPE_ATTRIBUTES = {registry.VERSION_KEY: registry.VERSION}
_OF_SPANS = _SCOPE_ATTRIBUTES | {registry.MARKS_END_KEY: True}
_SPANS_SCOPE = InstrumentationScope(registry.SCOPE, __version__, attributes=_OF_SPANS)
SCOPE = InstrumentationScope(registry.SCOPE, __version__, attributes=_SCOPE_ATTRIBUTES)
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


def _parent(span: Span) -> trace.SpanContext | None:
    if span.parent_id is None:
        return None
    return trace.SpanContext(span.trace_id, span.parent_id, False, _SAMPLED, span.state)


def _attributes(span: Span) -> Attributes:
    return {
        key: text.encodable(value) if isinstance(value, str) else tuple(value) if isinstance(value, list) else value
        for key, value in span.attributes.items()
    }


def _links(span: Span) -> list[trace.Link]:
    return [trace.Link(trace.SpanContext(*link, True, _SAMPLED)) for link in span.links]


def _status(span: Span) -> trace.Status:
    return trace.Status() if span.error is None else trace.Status(trace.StatusCode.ERROR, span.error)


def readable(span: Span, epoch: int, resource: Resource) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        trace.SpanContext(span.trace_id, span.span_id, False, _SAMPLED, span.state),
        _parent(span),
        resource,
        _attributes(span),
        links=_links(span),
        status=_status(span),
        start_time=epoch + span.start,
        end_time=epoch + span.end,
        instrumentation_scope=_SPANS_SCOPE,
    )


class ExporterSink:
    """A sink that gives the SDK's own kind of span to any exporter."""

    def __init__(self, exporter: SpanExporter, resource: Resource) -> None:
        self._exporter = exporter
        self._resource = resource

    def __call__(self, spans: Iterable[Span], epoch: int) -> bool:
        batch = [readable(span, epoch, self._resource) for span in spans]
        return self._exporter.export(batch) is SpanExportResult.SUCCESS


class ProviderSink(IdGenerator):
    """It is also its tracer's source of ids, since those were fixed elsewhere."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._provider = provider
        self._tracer = self._get_tracer()
        self._has_warned = False

    def __call__(self, spans: Iterable[Span], epoch: int) -> bool:
        if isinstance(self._tracer, trace.ProxyTracer):  # the global provider may have been set since
            self._tracer = self._get_tracer()
        for span in spans:
            self._starting, context = span, Context()
            if parent := _parent(span):
                context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
            started = self._tracer.start_span(
                span.name, context, attributes=_attributes(span), links=_links(span), start_time=epoch + span.start
            )
            if started.is_recording() and started.get_span_context().span_id != span.span_id:
                self._warn_of_other_ids()
            started.set_status(_status(span))
            started.end(epoch + span.end)
        return True

    def generate_trace_id(self) -> int:
        return self._starting.trace_id

    def generate_span_id(self) -> int:
        return self._starting.span_id

    def _get_tracer(self) -> trace.Tracer:
        tracer = self._provider.get_tracer(registry.SCOPE, __version__, attributes=_OF_SPANS)
        # Set on our scope's tracer alone, so the provider is otherwise untouched.
        vars(tracer).update(id_generator=self, sampler=sampling.ALWAYS_ON)
        return tracer

    def _warn_of_other_ids(self) -> None:
        if self._has_warned:
            return
        self._has_warned, consequence = True, "spans sent through your provider lose their parents"
        if isinstance(self._tracer, Tracer):
            SdkChanged("a tracer's `id_generator`", consequence).warn()
        else:
            logger.warning("The tracer is not the SDK's, so %s. Pass an SDK TracerProvider, or none.", consequence)
