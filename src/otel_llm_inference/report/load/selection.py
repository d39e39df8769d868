"""Which chunks of a store's files a window takes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from otel_llm_inference.report.errors import Fatal
from otel_llm_inference.report.load.window import Window
from otel_llm_inference.schema import registry
from otel_llm_inference.store import contents, segment
from otel_llm_inference.store.contents import Chunk, Damaged, Preamble, Series, Spans
from otel_llm_inference.store.segment import Place

_AT_ONCE = 32  # chunks


class Stretch(NamedTuple):
    """One reporter's chunks in a window."""

    preamble: Preamble
    baseline: Place | None  # whose metrics are taken off. There is none where the stretch begins with the reporter
    places: list[Place]
    is_whole: bool  # nothing is missing at its end

    @property
    def missing(self) -> int:
        """The chunks that are gone from its middle."""
        places = [self.baseline, *self.places] if self.baseline else self.places
        return sum(later.number - earlier.number - 1 for earlier, later in pairwise(places))


class Index:
    """What some segments hold. One that cannot be read is left out, and named in `damage`."""

    def __init__(self, paths: Iterable[Path], is_history: bool = False) -> None:
        self._is_history = is_history
        self.damage: list[str] = []
        self.paths: list[Path] = []
        self._preambles: dict[Path, dict[str, Preamble]] = {}
        self._idle: Place | None = None
        by_reporter: defaultdict[str, dict[int, Place]] = defaultdict(dict)
        for path in paths:
            try:
                for place in segment.places(path):
                    known = by_reporter[place.reporter]  # windows that were saved apart may overlap
                    both = known.get(place.number, place), place
                    known[place.number] = max(both, key=lambda it: (it.has_spans, it.until))
                self.paths.append(path)
            except Damaged as error:
                self._skip(path, error)
        self._reporters = [[each[number] for number in sorted(each)] for each in by_reporter.values()]
        self._reporters.sort(key=lambda places: places[0].since)

    def _skip(self, path: Path, error: Damaged) -> None:
        if isinstance(error, segment.TooNew):
            raise Fatal(f"{path}: {error}.") from None
        # A reporter may have just made the file, or removed it for being the oldest.
        if path.exists() and (path.stat().st_size or not self._is_history):
            self.damage += [message] if (message := f"{path}: {error}. That was skipped.") not in self.damage else []

    @property
    def places(self) -> list[Place]:
        return [each for places in self._reporters for each in places if each.has_spans]

    def add_idle_time(self, until: int) -> None:
        """An idle reporter writes only once a minute. This stands for the chunk that it had no reason to write."""
        last = self._reporters[-1][-1]
        self._idle = last._replace(number=last.number + 1, since=last.until, until=until, request_count=0)
        self._reporters[-1].append(self._idle)

    def preamble(self, place: Place) -> Preamble | None:
        try:
            if place.path not in self._preambles:
                self._preambles[place.path] = segment.preambles(place.path)
            if (found := self._preambles[place.path].get(place.reporter)) is None:
                raise Damaged("it does not say whose it is")
        except Damaged as error:
            self._skip(place.path, error)
            return None
        if found.schema_version > registry.VERSION:
            raise Fatal(f"{place.path}: this was recorded by a later release. Upgrade otel-llm-inference.")
        return found

    def stretches(self, window: Window, is_live: bool = False) -> Iterator[Stretch]:
        for places in self._reporters:
            if not (inside := _inside(places, window)):
                continue
            first, last = inside[0], inside[-1]
            # With the chunk before it gone, nothing says how much of the first one's totals is its own.
            has_baseline = first and places[first - 1].number == places[first].number - 1
            first += bool(places[first].number and not has_baseline)
            chosen = [each for each in places[first : last + 1] if each.has_spans]
            if preamble := next(filter(None, map(self.preamble, reversed(chosen))), None):
                goes_on = last + 1 < len(places) or (is_live and places is self._reporters[-1])
                yield Stretch(
                    preamble, places[first - 1] if chosen[0].number else None, chosen, goes_on or chosen[-1].is_last
                )

    def chunks(self, places: Sequence[Place]) -> Iterator[Chunk]:
        yield from self._written([each for each in places if each is not self._idle])
        if (idle := self._idle) and idle in places:
            none = contents.pack(Spans([], []))
            for last in self._written([idle]):
                later = replace(last, number=idle.number, since=idle.since, until=idle.until)
                yield replace(later, request_count=0, names=b"", requests=none, incidents=none)

    def _written(self, places: Sequence[Place]) -> Iterator[Chunk]:
        for path, group in groupby(places, lambda each: each.path):
            rows = [each.row for each in group]
            try:
                for at in range(0, len(rows), _AT_ONCE):
                    yield from segment.chunks(path, rows[at : at + _AT_ONCE])
            except Damaged as error:
                self._skip(path, error)

    def series(self, place: Place, name: str) -> list[Series]:
        """Of one metric, in one chunk. There are none if that is damaged."""
        try:
            found = [it for each in self.chunks([place]) for it in contents.unpack(each.metrics, list[Series])]
        except Damaged:
            return []
        return [each for each in found if each.metric == name]

    def naming(self, names: Sequence[str]) -> list[Place]:
        """The chunks that may have a request with one of these ids."""
        found: list[Place] = []
        for path in self.paths:
            try:
                found += segment.places(path, names)
            except Damaged as error:
                self._skip(path, error)
        return found


def _inside(places: Sequence[Place], window: Window) -> list[int]:
    """The positions of a window's chunks. Times that a clock was set back over came twice, and the later are meant."""
    runs = groupby(range(len(places)), lambda at: window.since < places[at].until <= window.until)
    last = [[*run] for is_inside, run in runs if is_inside][-1:]
    return [at for run in last for at in run if places[at].has_spans]


class Chosen(NamedTuple):
    """A window of one or more stores, with the sentences that say which it is."""

    parts: list[tuple[Index, Stretch]]
    notes: list[str]
    damage: list[str]
    unread_deaths: Sequence[str] = ()  # the names of other launches that died in the window

    @property
    def all_damage(self) -> list[str]:
        """With what reading it has found."""
        return [*dict.fromkeys([*self.damage, *(each for index, _ in self.parts for each in index.damage)])]
