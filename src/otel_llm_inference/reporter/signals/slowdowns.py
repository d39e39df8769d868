"""A slowdown's span and its counter."""

from otel_llm_inference import ids
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.schema import attr, metric, registry, span
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.slowdowns.causes import Cause
from otel_llm_inference.state.slowdowns.slowdown import Slowdown


def start_at_zero(engine: Engine, metrics: Metrics) -> None:
    for cause in registry.ATTRIBUTES[attr.SLOWDOWN_CAUSE].values:
        metrics.add(metric.SLOWDOWN_TIME, engine.labelled((attr.SLOWDOWN_CAUSE, cause)), 0.0)


def send(
    engine: Engine, slowdown: Slowdown, cause: Cause, throttling: dict[int, list[str]], spans: Spans, metrics: Metrics
) -> None:
    """`throttling` has the reasons for which NVML said that each rank's GPU was throttled meanwhile."""
    if cause.name != "device":
        throttling = {}
    elif len(throttling) == 1 and len(engine.scheduler.ranks) > 1:
        cause = cause._replace(rank=next(iter(throttling)))
    known: dict[str, AttributeValue | None] = {
        **engine.attributes,
        **_describe(cause),
        **descriptions.id_list(list(slowdown.requests)),
        attr.STEP_NUMBER: slowdown.first_step,
        attr.SLOWDOWN_STEPS: slowdown.steps,
        attr.LOST_SECONDS: slowdown.lost / 1e9,
        attr.EXPECTED_SECONDS: slowdown.expected / 1e9 if slowdown.steps else None,
        attr.IS_NEW_NORMAL: slowdown.is_new_normal or None,
        attr.THROTTLE_REASONS: [*dict.fromkeys(each for reasons in throttling.values() for each in reasons)] or None,
    }
    attributes = {key: value for key, value in known.items() if value is not None}
    metrics.add(metric.SLOWDOWN_TIME, engine.labelled((attr.SLOWDOWN_CAUSE, cause.name)), slowdown.lost / 1e9)
    spans.send(span.SLOWDOWN, ids.new_trace(), None, slowdown.start, slowdown.end, attributes)


def _describe(cause: Cause) -> dict[str, AttributeValue | None]:
    known: dict[str, AttributeValue | None] = {
        attr.SLOWDOWN_CAUSE: cause.name,
        attr.PID: cause.pid,
        attr.RANK: cause.rank,
        attr.AWAITED_RANK: cause.awaited_rank,
        attr.WAS_STOPPED: cause.was_stopped or None,
        attr.GC_GENERATION: cause.generation,
        attr.GIL_THREAD: cause.thread,
    }
    return {**known, **descriptions.of_frames(cause.frames)}
