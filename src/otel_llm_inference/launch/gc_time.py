"""Adds long garbage collections up in the journal's header. No event is recorded: one can start inside any write."""

import gc
import time
from collections.abc import Mapping
from contextlib import suppress

from otel_llm_inference import native
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.storage import Header

LONG_NS = 1_000_000
_header: Header | None = None
_began = 0


def collecting(phase: str, details: Mapping[str, int]) -> None:
    """The extension has a twin of this."""
    global _began
    if phase == "start":
        _began = time.monotonic_ns()
    elif (nanoseconds := time.monotonic_ns() - _began) >= LONG_NS:
        _add(details, nanoseconds)


def _add(details: Mapping[str, int], nanoseconds: int) -> None:
    if _header is not None:
        _header[layout.GC_WORDS[details["generation"]]] += nanoseconds


def count_in(header: Header | None) -> None:
    global _header
    _header = header
    with suppress(ValueError):
        gc.callbacks.remove(native.choose(collecting))
    if header is not None:
        gc.callbacks.append(native.choose(collecting))


if native.extension is not None:
    native.extension.bind_collecting(_add, LONG_NS)
