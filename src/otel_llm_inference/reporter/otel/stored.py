"""Our spans and metrics as a store holds them."""

from collections.abc import Iterable, Iterator

from otel_llm_inference.reporter.otel.metrics import Distribution, Snapshot, is_exportable
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.schema import attr, span
from otel_llm_inference.store.contents import Series, Spans, StoredSpan


def batch(spans: Iterable[Span], epoch: int) -> Spans:
    shapes: dict[tuple[str, ...], int] = {}
    stored = [
        StoredSpan(
            each.name,
            each.trace_id.to_bytes(16).hex(),
            each.span_id.to_bytes(8).hex(),
            each.parent_id.to_bytes(8).hex() if each.parent_id else "",
            epoch + each.start,
            epoch + each.end,
            shapes.setdefault(tuple(each.attributes), len(shapes)),
            tuple(each.attributes.values()),  # type: ignore[arg-type]  # a list is packed as a tuple is
            each.error,
            tuple([(f"{trace:032x}", f"{own:016x}") for trace, own in each.links]) if each.links else (),
        )
        for each in spans
    ]
    return Spans([*shapes], stored)


def names(requests: Iterable[Span]) -> Iterator[str]:
    """All that `explain` may be given for them."""
    for each in requests:
        yield each.trace_id.to_bytes(16).hex()
        for key in attr.REQUEST_ID, attr.RESPONSE_ID, attr.PREFILL_ID:
            if name := each.attributes.get(key):
                yield str(name)


def describes_an_engine(found: Span) -> bool:
    """Whether a window of later times may need it."""
    if found.name == span.COMPILE:
        return found.attributes.get(attr.COMPILE_KIND) == "cuda_graph"
    return found.name in (span.STARTUP, span.KV_CACHE_INIT, span.SCHEDULER_INIT, span.COST_MODEL, span.STALL)


def series(now: Snapshot, before: Snapshot) -> Iterator[Series]:
    for metric, by_labels in now.items():
        for labels, value in by_labels.items():
            if not is_exportable(metric, value.total if isinstance(value, Distribution) else value):
                continue
            if isinstance(value, Distribution):
                earlier = before.get(metric, {}).get(labels)
                low, high = value.extremes_after(earlier.in_windows if isinstance(earlier, Distribution) else 0)
                buckets = {at: count for at, count in enumerate(value.counts) if count}
                yield Series(
                    metric.name, labels, value.total, buckets, None if low is None or high is None else (low, high)
                )
            else:
                yield Series(metric.name, labels, value)
