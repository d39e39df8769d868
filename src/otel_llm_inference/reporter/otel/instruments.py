"""Mirrors our metrics on ordinary SDK instruments, for a reader that has no producer of ours."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial

from opentelemetry import metrics, trace
from opentelemetry.context import Context

from otel_llm_inference.ids import SpanIds
from otel_llm_inference.reporter.otel.metrics import Distribution, Metrics, is_exportable
from otel_llm_inference.schema import registry
from otel_llm_inference.schema.registry import Metric
from otel_llm_inference.state.engine import Labels
from otel_llm_inference.version import __version__


class _Mirror:
    """The SDK instruments that stand for our metrics on one provider."""

    def __init__(self, meter: metrics.Meter, store: Metrics) -> None:
        self.store = store
        self._histograms: dict[Metric, metrics.Histogram] = {}
        observables: dict[str, Callable[..., object]] = {
            "counter": meter.create_observable_counter,
            "up-down counter": meter.create_observable_up_down_counter,
            "gauge": meter.create_observable_gauge,
        }
        for each in registry.METRICS.values():
            if each.needs_producer:
                continue
            if each.kind == "histogram":
                self._histograms[each] = meter.create_histogram(
                    each.name, each.unit, each.description, explicit_bucket_boundaries_advisory=each.buckets
                )
            else:
                observables[each.kind](each.name, [partial(self._observe, each)], each.unit, each.description)

    def _observe(self, metric: Metric, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for labels, value in self.store.snapshot().get(metric, {}).items():
            if not isinstance(value, Distribution) and is_exportable(metric, value):
                yield metrics.Observation(value, dict(labels))

    def record(self, metric: Metric, labels: Labels, value: float, ids: SpanIds | None) -> None:
        if metric in self._histograms and is_exportable(metric, value):
            context = Context()
            if ids is not None:
                sampled = trace.SpanContext(*ids, False, trace.TraceFlags(trace.TraceFlags.SAMPLED))
                context = trace.set_span_in_context(trace.NonRecordingSpan(sampled), context)
            self._histograms[metric].record(value, dict(labels), context)


# A meter keeps an instrument's first callback for good, so instrumenting again must reuse the mirror.
_mirrors: "weakref.WeakKeyDictionary[metrics.MeterProvider, _Mirror]" = weakref.WeakKeyDictionary()


def mirror_on_instruments(store: Metrics, provider: metrics.MeterProvider) -> None:
    if provider not in _mirrors:
        meter = provider.get_meter(registry.SCOPE, __version__, attributes={registry.VERSION_KEY: registry.VERSION})
        _mirrors[provider] = _Mirror(meter, store)
    _mirrors[provider].store = store
    store.delivered[_mirrors[provider]] = 0  # the SDK never forgets a series, so ended ones must stay to be reused
    store.on_record.append(_mirrors[provider].record)
