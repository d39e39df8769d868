"""Follows a journal without writing to it, so that neither its engine nor its reporter can tell."""

import os
from itertools import chain
from pathlib import Path

from otel_llm_inference.journal import layout, records, tail
from otel_llm_inference.journal.records import Record


class PassiveReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lasting = self._ring = 0  # how far each has been read
        self._next_sequence = 1

    def read_new(self) -> list[Record]:
        """The first call gives all that the ring still has."""
        with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            words = tail.header(file.read(layout.HEADER_BYTES))
            layout.check_header(words)
            pid, start, self._lasting = words[layout.PID_WORD], self._lasting, words[layout.LASTING_HEAD_WORD]
            file.seek(layout.HEADER_BYTES + start)
            lasting = file.read(min(self._lasting - start, layout.LASTING_BYTES))
            position, data = tail.ring_bytes(file, words, words[layout.RING_HEAD_WORD] - self._ring)
            self._ring = words[layout.RING_HEAD_WORD]
        if rest := list(chain.from_iterable(records.batches(data, position, pid))):
            _, self._next_sequence = records.mark_gaps(rest, self._next_sequence)
        return [*chain.from_iterable(records.batches(lasting, start, pid)), *rest]
