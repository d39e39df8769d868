"""Leaves out of a first reading the old steps and the ended requests, which are most of a journal and change no view.

An engine's steps are taken up again at a snapshot, as after a gap. Open requests keep all their own events.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Union

import msgspec

from otel_llm_inference.journal import events, records
from otel_llm_inference.journal.records import Record
from otel_llm_inference.journal.tail import PassiveReader

# After the snapshot at which steps are taken up again, so many show who is decoding, and end those in flight.
MARGIN_STEPS = 16
# A snapshot, and the gauges that follow it, say all that a view needs of these.
_OF_STEPS = {
    *(events.StepExecuted, events.StepCompleted, events.StepTimedOnDevice, events.NothingScheduled),
    *(events.InputsEncoded, events.RanksSynced, events.DraftsVerified, events.StackSampled),
    *(events.BlocksChanged, events.BlocksHashed, events.BlocksEvicted, events.BlocksMoved),
    *(events.PoolChanged, events.QueuesChanged, events.OutputsHandedOn, events.ServerWorked),
}


def _stand_in(kind: Any, *fields: str) -> type:
    """A type that decodes only the first fields of an event, which is several times quicker."""
    return msgspec.defstruct(kind.__name__, fields, tag=kind.__struct_config__.tag, array_like=True, gc=False)


_Scheduled = _stand_in(events.StepScheduled, "engine")
_IGNORED = frozenset(map(_stand_in, _OF_STEPS))
_KINDS: Any = (*_IGNORED, _Scheduled, *records.KINDS - _OF_STEPS - {events.StepScheduled})
_Skimmed: Any = msgspec.defstruct(
    "_Skimmed",
    ["time", "sequence", ("events", list[Union[_KINDS]]), "pid"],  # noqa: UP007
    array_like=True,
    gc=False,
)
_skim = msgspec.json.Decoder(list[_Skimmed]).decode


class SkimmedJournal:
    """The first reading of one journal. Its records up to `until` may be left out."""

    def __init__(self, reader: PassiveReader, until: int) -> None:
        self._reader, self._until = reader, until
        self._lasting, self._batches = reader.read_undecoded()
        seen = (it for each in self._lasting for it in each.events if isinstance(it, events.EngineSeen))
        self._instances = {each.engine: each.instance for each in seen}
        self._ends: list[int] = []  # the time of each batch's last record
        self._noted: list[tuple[int, Any]] = []  # the events that are not of steps, with their times
        self._noted_before = [0]  # how many of those come before each batch
        self._steps: defaultdict[str, list[int]] = defaultdict(list)  # when each was scheduled, by engine
        self._pid = self._first_kept = 0
        for batch in self._batches[:-1]:  # the reader needs the last, to know where the next reading goes on
            try:
                found = _skim(batch)
            except msgspec.ValidationError:
                break
            if not found:
                break
            self._note(found)

    def _note(self, batch: Sequence[Any]) -> None:
        self._pid = batch[0].pid
        self._ends.append(batch[-1].time)
        for record in batch:
            for event in record.events:
                if (kind := type(event)) is _Scheduled:
                    self._steps[event.engine].append(record.time)
                elif kind not in _IGNORED:
                    self._noted.append((record.time, event))
        self._noted_before.append(len(self._noted))

    def cuts(self) -> dict[str, int]:
        """For each engine that is scheduled here, the time from which its steps are needed.

        A first snapshot gives the batch. A second gives the tokens of the steps that were in flight at the first.
        """
        found, earlier = {}, defaultdict[str, list[int]](list)
        for engine, time in self._whole_snapshots():
            steps = self._steps[engine]
            before, old = bisect_left(steps, time), bisect_left(steps, self._until)
            if firsts := [each for each in earlier[engine] if 0 < each <= min(before, old) - MARGIN_STEPS]:
                found[engine] = steps[firsts[-1] - 1]
            earlier[engine].append(before)
        return found

    def _whole_snapshots(self) -> Iterator[tuple[str, int]]:
        """A snapshot lacks the tokens of a preempted request, and does not say that a holder of blocks has ended."""
        ended, preempted = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for time, event in self._noted:
            if (kind := type(event)) is events.RequestFinished:
                ended[event.engine].add(event.request)
                preempted[event.engine].discard(event.request)
            elif kind is events.RequestQueued:
                ended[event.engine].discard(event.request)
            elif kind is events.RequestPreempted:
                preempted[event.engine].add(event.request)
            elif kind is events.RequestAdmitted:
                preempted[event.engine].discard(event.request)
            if (
                kind is events.Snapshot
                and not preempted[event.engine]
                and ended[event.engine].isdisjoint(_holders(event))
            ):
                yield event.engine, time

    def skip(self, cuts: Mapping[str, int]) -> Iterator[tuple[tuple[str | None, str], int]]:
        """Leaves out the batches before all its engines' cuts, and gives each request that ended in them."""
        self._first_kept = bisect_left(self._ends, min((cuts.get(each, 0) for each in self._instances), default=0))
        del self._noted[self._noted_before[self._first_kept] :]
        for time, event in self._noted:
            if type(event) is events.RequestFinished:
                yield (self._instances.get(event.engine), event.request), time

    def kept(self, ended: Mapping[tuple[str | None, str], int]) -> list[Record]:
        """A request goes by its instance, since a front end may name another rank. Its id may be used again."""
        old = []
        for time, event in self._noted:
            if id := getattr(event, "request", None):
                is_needed = time > ended.get((self._instances.get(event.engine), id), 0)
            else:
                is_needed = type(event) is not events.Snapshot or event.live is not None
            if is_needed:
                old.append(Record(time, 0, (event,), self._pid))
        with suppress(ValueError):  # a record that is not JSON costs only its own journal
            old += self._reader.decoded(self._batches[self._first_kept :])
        return self._lasting + old


def _holders(snapshot: events.Snapshot) -> Iterable[str]:
    held = snapshot.blocks
    return chain(held.tables, held.sizes, held.counts, held.tokens, held.grown) if held else ()


def needed(journals: Sequence[SkimmedJournal]) -> Iterator[list[Record]]:
    """Each journal's records. A scheduler's journal decides for those of its workers and its front end."""
    cuts = dict(each for journal in journals for each in journal.cuts().items())
    ended = dict(each for journal in journals for each in journal.skip(cuts))
    return (journal.kept(ended) for journal in journals)
