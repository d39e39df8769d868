"""This host's history: its launches, and a window of one of them."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from otel_llm_inference import settings
from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.gc_pause import without_collections
from otel_llm_inference.report.load import lead_in, memory
from otel_llm_inference.report.load.decoding import Decoder
from otel_llm_inference.report.load.selection import Chosen, Index, Stretch
from otel_llm_inference.report.load.stored import StretchReader
from otel_llm_inference.report.load.window import Window
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import counted, listed, moment, shortened
from otel_llm_inference.schema import attr, metric, outcomes, span
from otel_llm_inference.store import folder

_LIVE_SECONDS = 15  # a reporter writes or touches its newest file every two seconds
_WAIT_SECONDS = 5
_FOLD_SECONDS = 0.2  # from a request's end until its reporter has read of that
_MAX_LISTED = 5


def _when(nanoseconds: int) -> str:
    return f"{moment(nanoseconds):%Y-%m-%d %H:%M:%S}"


class Launch:
    """One launch in the history. Its index is of the moment when it was made."""

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self.name, self.paths, self.index = name, paths, Index(paths, is_history=True)
        self.places = self.index.places
        self.has_ended = bool(self.places) and self.places[-1].is_last
        self.is_live = False  # it has been seen to write

    @property
    def written_at(self) -> float:
        with suppress(OSError):
            return self.paths[-1].stat().st_mtime
        return 0

    @property
    def may_be_live(self) -> bool:
        return not self.has_ended and time.time() - self.written_at < _LIVE_SECONDS

    def requests_in(self, window: Window) -> int:
        return sum(each.request_count for each in self.places if window.since < each.until <= window.until)

    def overlaps(self, window: Window) -> bool:
        if self.may_be_live and self.places[-1].until < window.until:
            return True
        return any(each.since < window.until and window.since < each.until for each in self.places)

    @property
    def failed_to_start(self) -> bool:
        """Its last start-up ended in an error, and not by a signal to stop."""
        preamble = self.index.preamble(self.places[-1])
        errors = [
            (each.end, dict(batch.attributes(each)).get(attr.ERROR_TYPE))
            for batch in (preamble.batches if preamble else ())
            for each in batch.spans
            if each.name == span.STARTUP
        ]
        return bool(errors) and max(errors, key=lambda each: each[0])[1] not in (None, outcomes.STOPPED)

    def died_in(self, window: Window) -> bool:
        """Its engine crashed or failed to start, or it was killed with its reporter."""
        if self.is_live or not window.since < (last := self.places[-1]).until <= window.until:
            return False
        crashes = self.index.series(last, metric.CRASHES.name)
        return not self.has_ended or any(each.value for each in crashes) or self.failed_to_start

    def __str__(self) -> str:
        facts = []
        if preamble := self.index.preamble(self.places[-1]):
            known = (dict(batch.attributes(each)) for batch in preamble.batches for each in batch.spans)
            facts += [shortened(str(model)) for model in dict.fromkeys(each.get(attr.MODEL) for each in known) if model]
            facts += [f"pid {preamble.resource.get('process.pid')}"]
        state = (
            "running"
            if self.may_be_live
            else f"{'ended' if self.has_ended else 'last seen'} {_when(self.places[-1].until)} UTC"
        )
        state = f"failed to start, {state}" if self.failed_to_start else state
        return f"{self.name} ({', '.join([*facts[:4], state])})"


class History:
    """The launches that have a history on this host, the newest last."""

    def __init__(self) -> None:
        self._asked_at, self.path = time.time(), folder.of_history(chosen := settings.read())
        self.launches = self._find()
        if not self.launches and not chosen.history_megabytes:
            raise CannotReport(f"There is no history, since {settings.PREFIX}HISTORY_MEGABYTES is 0. Name a recording.")
        if not self.launches:
            raise CannotReport(
                f"There is no history in {self.path}. Name a recording, or run this on the engine's host, as its "
                f"user, with its {settings.PREFIX}BLACKBOX_DIR and TMPDIR. `otel-llm-inference doctor` says if one "
                "can be written."
            )

    def _find(self) -> list[Launch]:
        paths: defaultdict[str, list[Path]] = defaultdict(list)
        try:
            for path, name, _ in folder.segments_in(self.path):
                paths[name].append(path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CannotReport(f"{self.path}: {error.strerror}. The history is for the engine's user alone.") from error
        launches = [Launch(*each) for each in paths.items()]
        if not any(each.places for each in launches) and (
            damage := [it for each in launches for it in each.index.damage]
        ):
            raise CannotReport(damage[0])
        return sorted((each for each in launches if each.places), key=lambda each: each.places[0].since)

    def catch_up(self) -> None:
        """Wait until each running reporter has written what it knew when the command began."""
        deadline, waiting = time.monotonic() + _WAIT_SECONDS, {each.name for each in self.launches if each.may_be_live}
        live: set[str] = set()
        while waiting - live and time.monotonic() < deadline:
            time.sleep(0.05)
            with suppress(OSError):
                for path, name, _ in folder.segments_in(self.path):
                    if name in waiting and os.stat(path).st_mtime > self._asked_at + _FOLD_SECONDS:
                        live.add(name)
        if waiting:
            self.launches = self._find()
        for each in self.launches:
            each.is_live = each.name in live

    def named(self, names: Sequence[str]) -> list[Launch]:
        """All of them for no name, and for `all`."""
        if unknown := set(names) - {"all", *(each.name for each in self.launches)}:
            known = "; ".join(map(str, self.launches[-_MAX_LISTED:]))
            raise CannotReport(f"The history has no launch {listed(sorted(unknown))}. The newest are {known}.")
        return [each for each in self.launches if not names or "all" in names or each.name in names]

    def reach(self, names: Sequence[str]) -> list[str]:
        launches = self.named(names)
        return [f"Searched {counted(len(launches), 'launch')}, back to {_when(launches[0].places[0].since)} UTC."]

    def choose(self, window: Window, names: Sequence[str]) -> Chosen:
        """With no name, the newest launch that has requests in the window."""
        if window.until > (self._asked_at - _LIVE_SECONDS) * 1e9 or any(
            it.may_be_live and it.places[-1].until <= window.until for it in self.launches
        ):
            self.catch_up()
        there = [each for each in self.named(names) if each.overlaps(window)]
        if not there:
            newest = self.named(names)[-1]
            begins = f"Launch {newest} begins at {_when(newest.places[0].since)} UTC."
            raise CannotReport(f"The history has nothing from those times. {begins}")
        chosen = there if names else [next((it for it in reversed(there) if it.requests_in(window)), there[-1])]
        found = Chosen([], [], [])
        for launch in chosen:
            if launch.is_live and launch.places[-1].until <= window.since:
                launch.index.add_idle_time(min(window.until, time.time_ns()))
            stretches = [*launch.index.stretches(window, launch.is_live)]
            found.parts.extend((launch.index, each) for each in stretches)
            if stretches:
                _say_what(found, launch, window, stretches[0])
        if not found.parts:
            cause = "was idle or frozen then, or its reporter could not write"
            hint = "A freeze is kept under the time when it ended or became a stall, so try a later end."
            raise CannotReport(f"The history has nothing from those times. Launch {chosen[-1]} {cause}. {hint}")
        found.notes.extend(_others(others := [each for each in there if each not in chosen], window))
        died = [each for each in others if each.died_in(window)]
        # With no start given, the question is about one launch, and whether the one that took its place has started.
        if not window.since:
            newest, read = there[-1], chosen[-1]
            is_successor = not read.may_be_live and read.places[-1].until < newest.places[-1].until
            died = [each for each in died if each is newest and is_successor and each.failed_to_start]
        return found._replace(unread_deaths=[each.name for each in died])


def _say_what(found: Chosen, launch: Launch, window: Window, first: Stretch) -> None:
    start = max(window.since, first.places[0].since)
    end = min(window.until, time.time_ns() if launch.is_live else launch.places[-1].until)
    found.notes.append(f"Read launch {launch}, from {_when(start)} to {_when(end)} UTC.")
    if first.baseline and first.baseline.until > window.since:
        lost = f"The history of launch {launch.name} reaches back only to {_when(start)} UTC."
        (found.damage if window.since else found.notes).append(
            f"{lost} {settings.PREFIX}HISTORY_MEGABYTES and _HOURS cap it."
        )


def _others(launches: Sequence[Launch], window: Window) -> Iterator[str]:
    if launches:
        yield f"Not read: {counted(len(launches), 'other launch')}. Choose with --launch NAME, or --launch all."
    for each in launches[-_MAX_LISTED:]:
        yield f"  {each}: {counted(each.requests_in(window), 'request')}"


@without_collections()
def read(chosen: Chosen, has_details: bool = True) -> Recorded:
    memory.check_room_for(sum(each.request_count for _, stretch in chosen.parts for each in stretch.places))
    decoder = Decoder(recorded := Recorded(has_details))
    for index, stretch in chosen.parts:
        StretchReader(decoder, index, stretch).read()
    recorded.unread_deaths = chosen.unread_deaths
    lead_in.offer(recorded, chosen.parts)
    recorded.damage += chosen.all_damage
    recorded.warnings += recorded.damage
    recorded.finish()
    return recorded
