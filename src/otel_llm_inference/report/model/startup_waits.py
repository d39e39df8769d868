"""What each kind of start-up work waited for, from the samples that its spans have."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from otel_llm_inference.report.model import startup_time
from otel_llm_inference.report.model.startup_time import Startup
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import duration, shortened
from otel_llm_inference.schema import attr, waits

_WORDS = {
    waits.CPU: startup_time.ON_CPU,
    waits.CPU_WAIT: startup_time.WAITING_FOR_CPU,
    waits.DISK: "waiting for the disk",
    waits.NETWORK: "waiting for the network",
    waits.HUB_REQUEST: "waiting on the network for the model hub's answers",
    waits.HUB_DOWNLOAD: "downloading from the model hub",
    waits.SUBPROCESS: "waiting for a subprocess",
    waits.PEER: "waiting for the engine's other processes",
    waits.OTHER: "asleep, or waiting for a lock or the device",
}


class Wait(NamedTuple):
    """The time that went to one kind of wait, and the line that had the most of it."""

    kind: str
    seconds: float
    place: str
    seconds_there: float

    @property
    def in_words(self) -> str:
        return f"{duration(self.seconds)} {_WORDS[self.kind]}"

    @property
    def with_place(self) -> str:
        if not self.place:
            return self.in_words
        part = "" if self.seconds_there >= 0.9 * self.seconds else f"{duration(self.seconds_there)} of it "
        return f"{self.in_words}, {part}in {shortened(self.place, 200)}"


def of_spans(spans: Iterable[Span]) -> list[Wait]:
    """Summed, the longest first."""
    by_kind: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for known in (each.attributes for each in spans):
        columns = known.texts(attr.WAIT_KINDS), known.texts(attr.WAIT_PLACES), known.numbers(attr.WAIT_SECONDS)
        for kind, place, seconds in zip(*columns, strict=False):
            if kind in _WORDS and seconds > 0:
                by_kind[kind][place] += seconds
    found = []
    for kind, places in by_kind.items():
        place = max(filter(None, places), key=places.__getitem__, default="")
        found.append(Wait(kind, sum(places.values()), place, places.get(place, 0)))
    return sorted(found, key=lambda each: -each.seconds)


def by_work(startup: Startup) -> dict[str, list[Wait]]:
    """In the order of `seconds_by_work`. Of ranks that did the same work, the one that the others waited for counts."""
    spans: defaultdict[str, defaultdict[int | None, list[Span]]] = defaultdict(lambda: defaultdict(list))
    spans[startup_time.UNEXPLAINED][None].append(startup.root)
    for part in startup.parts:
        spans[startup_time.label(part)][part.attributes.integer(attr.PID)].append(part)
    found = {}
    for work, seconds in startup.seconds_by_work.items():
        if slowest := max(map(of_spans, spans[work].values()), key=_own_seconds, default=[]):
            found[work] = _within(slowest, seconds)
    return found


def _own_seconds(found: list[Wait]) -> float:
    return sum(each.seconds for each in found if each.kind != waits.PEER)


def _within(found: list[Wait], seconds: float) -> list[Wait]:
    """Each moment counts once, though several processes, or several kinds of work, were sampled in it."""
    scale = min(1, seconds / sum(each.seconds for each in found))
    return [each._replace(seconds=each.seconds * scale, seconds_there=each.seconds_there * scale) for each in found]
