"""Finds a request by its id in a store, and reads only what explaining it takes."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from otel_llm_inference.report.gc_pause import without_collections
from otel_llm_inference.report.load import files, history, reading
from otel_llm_inference.report.load.decoding import Decoder
from otel_llm_inference.report.load.selection import Chosen, Index, Stretch
from otel_llm_inference.report.load.stored import StretchReader
from otel_llm_inference.report.load.window import Window
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import RESPONSE_PREFIXES
from otel_llm_inference.store.segment import Place

MAX_READ_WHOLE = 3000  # requests. With no more than these, all are read, so that a replay can test the advice
_MAX_NEIGHBOURS = 1200  # requests that ended near it, among which its culprits are
_MAX_PLACES = 50  # for an id that a client uses again and again
_BEFORE_NS, _AFTER_NS = 1800 * 10**9, 30 * 10**9  # in which an incident that held it up was written


def in_recording(id: str, paths: Sequence[Path], window: Window) -> Recorded:
    index = Index(filter(files.is_stored, files.find(paths)))
    is_large = sum(each.request_count for each in index.places) > MAX_READ_WHOLE
    if is_large and (places := _places(index, id, window)):
        return _excerpt([(index, places)])
    return reading.read(paths, window)


def in_history(id: str, window: Window, names: Sequence[str]) -> tuple[Recorded, list[str]]:
    """From every launch that has it, with a sentence on each. The result is empty if none has."""
    host = history.History()

    def having() -> list[tuple[history.Launch, list[Place]]]:
        return [(each, places) for each in host.named(names) if (places := _places(each.index, id, window))]

    if not (found := having()):  # it may have only just ended
        host.catch_up()
        found = having()
    notes = [f"Read launch {launch}." for launch, _ in found]
    if len(found) == 1 and (launch := found[0][0]).requests_in(window) <= MAX_READ_WHOLE:
        parts = [(launch.index, each) for each in launch.index.stretches(window, launch.may_be_live)]
        if set(found[0][1]) <= {place for _, each in parts for place in each.places}:
            return history.read(Chosen(parts, [], [])), notes
    return _excerpt([(launch.index, places) for launch, places in found]), notes or host.reach(names)


def _places(index: Index, id: str, window: Window) -> list[Place]:
    names = [*(prefix + id for prefix in RESPONSE_PREFIXES), id.lower()]
    return [each for each in index.naming(names) if window.since < each.until <= window.until][-_MAX_PLACES:]


@without_collections()
def _excerpt(found: Sequence[tuple[Index, Sequence[Place]]]) -> Recorded:
    decoder = Decoder(recorded := Recorded())
    for index, places in found:
        times = [each.until for each in places]
        since, until = min(times) - _BEFORE_NS, max(times) + _AFTER_NS
        # No totals are read, so a chunk counts even if the one before it has gone.
        for reporter, group in groupby(
            (it for it in index.places if since < it.until <= until), attrgetter("reporter")
        ):
            near, own = [*group], [each for each in places if each.reporter == reporter]
            if preamble := index.preamble(near[-1]):
                reader = StretchReader(decoder, index, Stretch(preamble, None, near, is_whole=True))
                reader.read_excerpt(_with_neighbours(own, near))
        recorded.warnings += index.damage
    recorded.is_excerpt = True
    recorded.finish()
    return recorded


def _with_neighbours(own: Sequence[Place], places: Sequence[Place]) -> list[Place]:
    chosen, room = [*own], _MAX_NEIGHBOURS - sum(each.request_count for each in own)
    for each in sorted(places, key=lambda each: abs(each.number - own[-1].number)) if own else ():
        if each not in own:
            if (room := room - each.request_count) < 0:
                break
            chosen.append(each)
    return chosen
