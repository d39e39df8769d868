"""How near one engine's steps come to the sizes that its warm-up left uncovered."""

from otel_llm_inference.journal.events import WarmupLeftGap
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.steps.step import Step

NEAR_SHARE = 0.9  # of the largest bucket
_WARNINGS = {"near": "step %d came near a gap in warm-up: %s", "beyond": "step %d fell in a gap in warm-up: %s"}


class WarmupGaps:
    """The count of one engine's steps that were near or beyond its largest buckets, and a warning at the first."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._gaps: dict[tuple[str, str], WarmupLeftGap] = {}  # a later warm-up replaces an earlier one's
        self._warned: set[tuple[str, str, str]] = set()

    def add(self, gap: WarmupLeftGap) -> None:
        self._gaps[gap.family, gap.dimension] = gap

    def step_ended(self, step: Step) -> None:
        for gap in self._gaps.values():
            if (size := _size(step, gap)) >= NEAR_SHARE * gap.largest:
                self._count(gap, "beyond" if size > gap.largest else "near", step)

    def _count(self, gap: WarmupLeftGap, reach: str, step: Step) -> None:
        labels = (attr.BUCKET_FAMILY, gap.family), (attr.GAP, gap.in_words), (attr.GAP_REACH, reach)
        self._metrics.add(metric.GAP_STEPS, self._engine.labelled(*labels))
        if (key := (gap.family, gap.dimension, reach)) not in self._warned:
            self._warned.add(key)
            logger.warning(_WARNINGS[reach], step.number, gap.in_words)


def _size(step: Step, gap: WarmupLeftGap) -> int:
    """What the step's decoding needed in the gap's dimension. A prefill has buckets of its own, or none by design."""
    scheduled = step.scheduled
    if not scheduled.decode_tokens:
        return 0
    if gap.dimension == "tokens":
        return scheduled.decode_tokens
    if gap.dimension == "batch":
        return (scheduled.size or 0) - len(scheduled.prefills)
    # Only the runner knows any other dimension, and it gives it in the shape of its forward call.
    parts = (part for family, shape, *_ in step.buckets if family == gap.family for part in (shape or "").split())
    return max((int(part.partition("=")[2]) for part in parts if part.startswith(f"{gap.dimension}=")), default=0)
