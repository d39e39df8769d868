"""Reads one reporter's chunks: as spans and points, and into a `Recorded`."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from otel_llm_inference.report.load import otlp
from otel_llm_inference.report.load.decoding import Decoder
from otel_llm_inference.report.load.selection import Index, Stretch
from otel_llm_inference.report.load.stored_metrics import Gains
from otel_llm_inference.report.model import stalls
from otel_llm_inference.report.model.recorded import AS_AFTER_CAP
from otel_llm_inference.report.model.requests import PHASES
from otel_llm_inference.report.model.telemetry import Attributes, OpenRequests, Span
from otel_llm_inference.report.wording import counted
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.store import contents
from otel_llm_inference.store.contents import Chunk, Damaged, Labels, Series, Spans
from otel_llm_inference.store.segment import Place

_MAX_SAMPLES = 2000  # of each gauge, for the charts
_LATELY_NS = 10 * 10**9
_NONE = Attributes()
# These are about what was sent to a collector, of which a store is independent.
_OF_EXPORTS = {((attr.DROP_REASON, each),) for each in ("export_failed", "queue_full", "metrics_refused")}
_OF_LAUNCH = metric.FIRST_ARRIVAL.name, metric.LAST_END.name
_T = TypeVar("_T")


class Contents(NamedTuple):
    """What one chunk adds to a window. The last one's points have the window's totals too."""

    clock_step: int
    batches: list[Spans]
    points: list[tuple[str, Labels, otlp.Point]]


def unpacked(index: Index, stretch: Stretch, metrics: Container[str]) -> Iterator[Contents]:
    def series_of(chunk: Chunk) -> list[Series]:
        found = _unpack(index, stretch, list[Series], chunk.metrics)
        return [it for each in found for it in each if it.metric in metrics]

    baseline = [it for each in index.chunks([stretch.baseline] if stretch.baseline else []) for it in series_of(each)]
    if stretch.baseline and not baseline:
        return  # its totals would be counted as the window's own
    gains, chunk, every = Gains(baseline), None, 1 + len(stretch.places) // _MAX_SAMPLES
    for chunk in index.chunks(stretch.places):
        gauges = gains.add(series) if (series := series_of(chunk)) else []
        is_sampled = chunk.number % every == 0 or chunk.number == stretch.places[-1].number
        points = [
            (each.metric, each.labels, otlp.Point(time_unix_nano=chunk.until, as_double=each.value))
            for each in (gauges if is_sampled else ())
            if each.metric != metric.END_MARK.name and not (stretch.baseline and each.metric in _OF_LAUNCH)
        ]
        yield Contents(chunk.clock_step, _unpack(index, stretch, Spans, chunk.incidents, chunk.requests), points)
    if stretch.missing:
        gains.has_all_extremes = False
        missing = f"{counted(stretch.missing, 'part')} of about two seconds each went missing, {AS_AFTER_CAP}"
        index.damage.append(f"{stretch.places[0].path.parent}: {missing}")
    if chunk:
        # The start tells a reporter's totals from those of the one that it replaced.
        point = partial(otlp.Point, start_time_unix_nano=stretch.places[0].since, time_unix_nano=chunk.until)
        points = [
            (name, labels, each)
            for name, labels, each in gains.points(stretch.preamble.bounds, point)
            if name != metric.SPANS.name and not (name == metric.DROPPED.name and labels in _OF_EXPORTS)
        ]
        ended = metric.END_MARK.name, ((attr.END_OF, "reporter"),), point(as_double=int(stretch.is_whole))
        yield Contents(chunk.clock_step, [], [*points, ended])


def _unpack(index: Index, stretch: Stretch, kind: type[_T], *parts: bytes) -> list[_T]:
    found = []
    for each in parts:
        try:
            found.append(contents.unpack(each, kind))
        except Damaged as error:
            index.damage.append(f"{stretch.places[0].path.parent}: {error}. That was skipped.")
    return found


def _load(points: Sequence[tuple[str, Labels, otlp.Point]]) -> Counter[object]:
    found: Counter[object] = Counter()
    for name, labels, each in points:
        if name == metric.REQUEST_ACTIVE.name and 0 <= (count := each.as_double or 0) < 1e9:
            found[dict(labels).get(attr.REQUEST_STATE)] += round(count)
    return found


def _still_open(loads: Sequence[tuple[int, Counter[object]]]) -> OpenRequests:
    (end, last), queues = loads[-1], [each.total() - each["running"] for _, each in loads]
    found = OpenRequests(last["running"], queues[-1], queues[0])
    for at in reversed(range(len(loads))):
        if end - (since := loads[at][0]) >= _LATELY_NS:
            return found._replace(
                fewest_lately=min(queues[at:]), lately_since=since, lately_seconds=(end - since) / 1e9
            )
    return found


class StretchReader:
    """Adds one reporter's chunks to a decoder's `Recorded`."""

    def __init__(self, decoder: Decoder, index: Index, stretch: Stretch) -> None:
        self._decoder, self._recorded, self._index, self._stretch = decoder, decoder.recorded, index, stretch
        self._launch = hash(stretch.preamble.launch)
        self._recorded.is_stored = True

    def read(self) -> None:
        stalled_at = None
        loads: list[tuple[int, Counter[object]]] = []  # each sample's time, and the requests in each state
        for step, batches, points in unpacked(self._index, self._stretch, self._recorded.totals):
            self._add(batches, step)
            if batches and points:
                loads.append((points[0][2].time_unix_nano - self._decoder.shift(self._launch, step), _load(points)))
            for name, labels, each in points:
                if point := self._decoder.point(name, self._launch, each, False, Attributes(labels), step):
                    self._recorded.add_point(point)
                    stalled_at = stalled_at or (point.time if point.value and name == metric.STALL_AGE.name else None)
        self._describe(stalled_at)
        if loads:
            self._recorded.still_open[self._launch] = _still_open(loads)
        if self._stretch.baseline:
            self._recorded.window_starts.setdefault(self._launch, self._stretch.places[0].since)
        self._recorded.counted_since.append(self._stretch.places[0].since if self._stretch.baseline else 0)

    def read_excerpt(self, with_requests: Sequence[Place]) -> None:
        """The requests of these chunks, the stretch's incidents, and no metrics."""
        index, stretch = self._index, self._stretch
        for chunk in index.chunks(with_requests):
            self._add(_unpack(index, stretch, Spans, chunk.requests), chunk.clock_step)
        # An incident is written when it ends, so none that held up these requests comes before their arrival.
        for chunk in index.chunks([each for each in stretch.places if each.until >= self._recorded.first_time]):
            self._add(_unpack(index, stretch, Spans, chunk.incidents), chunk.clock_step)
        self._describe(None)

    def _add(self, batches: Sequence[Spans], clock_step: int) -> None:
        for each in self._spans(batches, clock_step):
            self._recorded.add_span(each)

    def _spans(self, batches: Sequence[Spans], clock_step: int) -> Iterator[Span]:
        names, sound, launch = self._recorded.span_names, self._decoder.sound, self._launch
        shift = self._decoder.shift(launch, clock_step)
        for batch in batches:
            for each in batch.spans:
                if each.name in names:
                    known = _NONE if each.name in PHASES else sound(Attributes(batch.attributes(each)))
                    start, error = each.start - shift, each.error or ""
                    end = each.end - shift if each.end > each.start else start
                    yield Span(each.name, launch, each.trace_id, each.span_id, each.parent_id, start, end, known, error)

    def _describe(self, stalled_at: int | None) -> None:
        """Adds what the engines said of themselves at any time, and a stall that went on into the window."""
        spans = [*self._spans(self._stretch.preamble.batches, 0)]
        notices = [each for each in spans if each.name == span.STALL and stalled_at and each.start <= stalled_at]
        over = {(it.engine, it.start) for it in notices if stalls.has_recovered(it) and it.end < (stalled_at or 0)}
        for each in spans:
            if each.name != span.STALL:
                self._recorded.add_description(each)
        for each in notices:
            if (each.engine, each.start) not in over:
                self._recorded.add_span(each)
