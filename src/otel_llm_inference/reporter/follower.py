"""Follows the journals in a launch's folder, and feeds their records to the exporter in time order."""

import time

from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.reporter.signals.exporter import Exporter
from otel_llm_inference.state import merging

POLL_SECONDS = 0.2  # waking up costs as much as a hundred records
# A record is stamped just before it is written, so the newest may still be overtaken from another journal.
HOLD_BACK_NS = 50_000_000
TICK_NS = 250_000_000  # of journal time, while a backlog is fed
BEHIND_NS = 1_000_000_000
# The reporter waits this long for a stuck engine's stacks, or for the disk, between two signs of life.
FORENSICS_NS = 5_000_000_000


class Follower:
    """The reporter's loop over a launch's journals."""

    def __init__(self, journals: Journals, exporter: Exporter, heartbeat: Heartbeat | None = None) -> None:
        self.journals = journals
        self._exporter = exporter
        self._heartbeat = heartbeat
        self._ends: list[tuple[list[JournalReader], int]] = []  # that were noticed during a backlog, and when
        self._reported_by_predecessor = heartbeat.read().until if heartbeat else 0
        self._due = time.monotonic_ns()  # when the next sign of life is expected
        if exporter.forensics:
            exporter.forensics.show_life = lambda: self._note(FORENSICS_NS)

    def poll(self, hold_back: int = HOLD_BACK_NS) -> None:
        """Feed all that has been written so far."""
        while self._ends:
            self.journals.open_new()
            self._feed(*self._ends.pop(0))
        now = time.monotonic_ns()
        self.journals.open_new()
        gone = [reader for reader in self.journals.readers if reader.writer_gone()]
        self._feed(gone, time.monotonic_ns() if gone or not hold_back else now - hold_back)

    def _feed(self, gone: list[JournalReader], until: int) -> None:
        if self.journals.unread:
            self._exporter.processes_lost(self.journals.unread)
            self.journals.unread = 0
        self.journals.drain()
        self._exporter.journals_are_emptied(self.journals.emptied, until)
        if self._reported_by_predecessor:
            with self._exporter.catching_up():
                for records, _ in merging.slices(self.journals.readers, self._reported_by_predecessor):
                    self._note()
                    self._exporter.feed(records)
            self._reported_by_predecessor = 0
        noted = 0
        for records, reached in merging.slices(self.journals.readers, until):
            if is_tick := reached > noted:  # first, so that a successor repeats nothing
                self._note(until=(noted := min(until, reached + TICK_NS)))
                self._exporter.is_behind(time.monotonic_ns() - reached > BEHIND_NS)
            self._exporter.feed(records)
            if is_tick and noted < until:
                self._exporter.tick(reached)
            if reached < until:
                self._notice_ends(gone)
        for reader in gone:
            self._exporter.process_ended(reader.pid, until)
        for reader in gone:  # only now, since a crash keeps them all
            self.journals.remove(reader)
        self._exporter.is_behind(time.monotonic_ns() - until > BEHIND_NS)
        self._exporter.tick(until)
        self._note()

    def finish(self) -> None:
        self.poll(hold_back=0)
        self._exporter.close(time.monotonic_ns())
        self.journals.close()

    def _notice_ends(self, gone: list[JournalReader]) -> None:
        """A killed process leaves no time of death, and the end of a backlog can be many seconds too late for one."""
        known = {*gone, *(reader for readers, _ in self._ends for reader in readers)}
        if ended := [reader for reader in self.journals.readers if reader not in known and reader.writer_gone()]:
            self._ends.append((ended, time.monotonic_ns()))

    def _note(self, patience: int = round(POLL_SECONDS * 1e9), **progress: int) -> None:
        """Show life, and expect to do so again within `patience`. If this is late, the reporter was frozen."""
        if (now := time.monotonic_ns()) > self._due:
            self._exporter.was_frozen(self._due, now)
        self._due = now + patience
        if self._heartbeat is not None:
            self._heartbeat.note(**progress)
