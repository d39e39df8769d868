"""A window that begins with a queue, read again from before that queue formed, which is what a replay needs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.gc_pause import without_collections
from otel_llm_inference.report.load import memory
from otel_llm_inference.report.load.decoding import Decoder
from otel_llm_inference.report.load.selection import Index, Stretch
from otel_llm_inference.report.load.stored import StretchReader
from otel_llm_inference.report.load.window import Window
from otel_llm_inference.report.model import window_edges
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.store.segment import Place

MAX_REQUESTS, MAX_CHUNKS = 20_000, 1_800  # that are added. That many chunks are an hour


def offer(recorded: Recorded, parts: Sequence[tuple[Index, Stretch]]) -> None:
    if len(parts) == 1:
        recorded.read_with_lead_in = partial(_read, *parts[0])


@without_collections()
def _read(index: Index, stretch: Stretch) -> Recorded | None:
    """None if the store does not reach back so far, or there is no memory for it."""
    if (since := _last_without_queue(index, stretch)) is None:
        return None
    for wider in index.stretches(Window(since, stretch.places[-1].until)):
        if wider.places[-1] == stretch.places[-1] and not wider.missing:
            with suppress(CannotReport):
                memory.check_room_for(sum(each.request_count for each in wider.places))
                StretchReader(Decoder(recorded := Recorded()), index, wider).read()
                recorded.finish()
                return recorded
    return None


def _last_without_queue(index: Index, stretch: Stretch) -> int | None:
    first, added = stretch.places[0], 0
    earlier = [each for each in index.places if each.reporter == first.reporter and each.number < first.number]
    for place in reversed(earlier[-MAX_CHUNKS:]):
        if added > MAX_REQUESTS:
            break
        if added and _has_no_queue(index, place):
            return place.until
        added += place.request_count
    return None


def _has_no_queue(index: Index, place: Place) -> bool:
    active = index.series(place, metric.REQUEST_ACTIVE.name)
    waiting = sum(each.value for each in active if (attr.REQUEST_STATE, "running") not in each.labels)
    return waiting * (place.until - place.since) <= place.request_count * window_edges.QUEUE_NS
