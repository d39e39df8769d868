"""How many of an engine's drafts are accepted, and what its decoding would take without them.

Steps are gathered into stretches of like acceptance and batch size. The cost model is asked only when one ends.
"""

from collections.abc import Sequence
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from otel_llm_inference.journal import events
from otel_llm_inference.state.cost.curve import TILE
from otel_llm_inference.state.cost.model import CostModel
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.state.totals import Totals

STRETCH_NS = 10_000_000_000
IDLE_NS = 1_000_000_000  # a window of the history has the stretches that were sent in it, so none waits for later work
# A sample needs all three, so that chance seldom ends a stretch, and spans stay few.
SAMPLE_STEPS, SAMPLE_DRAFTS, SAMPLE_NS = 16, 256, 250_000_000
SAMPLE_DECODES = 2048  # in place of the drafts, where a scheduler gives large batches none
CHANGE_FACTOR, MIN_CHANGE = 2, 0.15  # of the acceptance rate
BATCH_FACTOR = 4


class Sample(Struct, gc=False):
    """Some steps in a row that decoded."""

    first_step: int
    start: int
    first_batch: int  # the requests that were in it before that step
    work: Workload  # of its last step, which stands for all
    end: int = 0
    steps: int = 0
    joined: int = 0
    decodes: int = 0  # one for each decoding request of each step
    drafted: int = 0
    accepted: int = 0


class Stretch(Struct):
    """Samples in a row that are alike."""

    first_step: int
    start: int
    end: int
    steps: int
    requests: int
    decodes: int
    drafted: int
    accepted: int
    # The time of its requests' decoding, summed over them, and the most that it would take with no drafts.
    nanoseconds: tuple[int, int] | None


class SpeculationObserver:
    """The notice of a stretch's end."""

    def speculated(self, engine: str, stretch: Stretch) -> None: ...


class Speculation:
    """One engine's drafts. It does nothing until the first are verified."""

    def __init__(self, engine: str, totals: Totals, observer: SpeculationObserver) -> None:
        self._engine, self._totals, self._observer = engine, totals, observer
        self.is_on = False
        self._verified: events.DraftsVerified | None = None  # of the step that completes next
        self._samples: list[Sample] = []
        self._open: Sample | None = None
        self._joined = 0  # requests, since the last step that decoded

    def verified(self, event: events.DraftsVerified) -> None:
        self.is_on, self._verified = True, event
        self._totals.draft_tokens["drafted"] += event.drafted
        self._totals.draft_tokens["accepted"] += event.accepted

    def step_completed(self, step: Step, start: int, end: int, cost: CostModel) -> None:
        verified, self._verified, work = self._verified, None, step.workload
        self._joined += len(step.scheduled.joined)
        if (decodes := work.rows - work.prefill_rows) <= 0:
            return
        joined, self._joined = min(self._joined, work.rows), 0
        sample = self._open = self._open or Sample(step.number, start, work.rows - joined, work)
        sample.work, sample.end, sample.steps = work, end, sample.steps + 1
        sample.joined, sample.decodes = sample.joined + joined, sample.decodes + decodes
        if verified is not None:
            sample.drafted, sample.accepted = sample.drafted + verified.drafted, sample.accepted + verified.accepted
        is_large = sample.drafted >= SAMPLE_DRAFTS or sample.decodes >= SAMPLE_DECODES
        if is_large and sample.steps >= SAMPLE_STEPS and end - sample.start >= SAMPLE_NS:
            self._open = None
            if self._samples and _differs(sample, self._samples):
                self.close(cost)
            self._samples.append(sample)

    def tick(self, time: int, cost: CostModel) -> None:
        first = self._samples[0] if self._samples else self._open
        is_idle = self._samples and time - (self._open or self._samples[-1]).end >= IDLE_NS
        if is_idle or (first and time - first.start >= STRETCH_NS):
            self.close(cost)

    def close(self, cost: CostModel) -> None:
        samples, self._samples, self._open = [*self._samples, *filter(None, [self._open])], [], None
        if not samples:
            return
        first, times = samples[0], _times(samples, cost)
        if times is not None:
            self._totals.decode_nanoseconds["on"] += times[0]
            self._totals.decode_nanoseconds["off"] += times[1]
        stretch = Stretch(
            first.first_step,
            first.start,
            samples[-1].end,
            sum(each.steps for each in samples),
            first.first_batch + sum(each.joined for each in samples),
            sum(each.decodes for each in samples),
            sum(each.drafted for each in samples),
            sum(each.accepted for each in samples),
            times,
        )
        self._observer.speculated(self._engine, stretch)


def _differs(sample: Sample, earlier: Sequence[Sample]) -> bool:
    rate = sum(each.accepted for each in earlier) / (sum(each.drafted for each in earlier) or 1)
    batch = sum(each.decodes for each in earlier) / sum(each.steps for each in earlier)
    low, high = sorted((rate, sample.accepted / (sample.drafted or 1)))
    smaller, larger = sorted((batch, sample.decodes / sample.steps))
    return high > max(CHANGE_FACTOR * low, low + MIN_CHANGE) or larger > BATCH_FACTOR * smaller


def _times(samples: Sequence[Sample], cost: CostModel) -> tuple[int, int] | None:
    """None if the model cannot price most of them."""
    with_drafts = without = 0.0
    priced = 0
    for sample in samples:
        if steps := step_times(sample.work, cost):
            with_drafts += sample.decodes * steps[0]
            without += (sample.decodes + sample.accepted) * steps[1]
            priced += sample.decodes
    whole = sum(each.decodes for each in samples)
    return (round(with_drafts * whole / priced), round(without * whole / priced)) if 2 * priced > whole else None


def step_times(work: Workload, cost: CostModel) -> tuple[int, int] | None:
    """What a step of these decoding requests takes, and the most that it would take with no drafts.

    The drafter runs in every step, so no fit can tell its time from the model's, and the second includes it.
    """
    work = work.without_prefills() if work.prefill_rows else work
    extras = tuple(each for each in work.extras if each[0] != "draft_tokens")
    plain = replace(work, decode_tokens=work.rows, extras=extras, padding=0, graph="", is_eager=False)
    now, then, curve = cost.expect(work), cost.expect(plain), cost.curve
    # Below its smallest step the curve is taken to be flat, which holds only within a tile.
    if not (now and then and curve) or curve.tokens[0] > TILE * ceil(plain.padded_tokens / TILE):
        return None
    return now.usual, min(now.usual, then.usual)
