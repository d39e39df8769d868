"""Stalls, each pieced together from its spans and the gauge of its age, and where their threads were."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from otel_llm_inference.report.model.telemetry import Attributes, EngineKey, Point, Span
from otel_llm_inference.schema import attr

_FRAME = re.compile(r'File "(.{1,500}?)", line (\d{1,9}) in (\S+)')
_WAITING = re.compile(r"(threading|queue|selectors)\.py|(asyncio|concurrent|multiprocessing)/.*")


class Frame(NamedTuple):
    """One frame of a thread's stack."""

    file: str
    line: str
    function: str


def has_recovered(stall: Span) -> bool:
    return stall.attributes.get(attr.STALL_RECOVERED) is True


def whole(notices: Iterable[Span], ages: Iterable[Point]) -> list[Span]:
    """One span a stall, from notices in order of start and end.

    A notice is sent when a stall is first seen, and a longer one if it recovers. Of one that never does,
    only the gauge says how long it went on.
    """
    by_engine: defaultdict[EngineKey, dict[int, Span]] = defaultdict(dict)
    for notice in notices:
        first = by_engine[notice.engine].get(notice.start, notice)
        attributes = Attributes(first.attributes | notice.attributes)
        by_engine[notice.engine][notice.start] = replace(notice, attributes=attributes)
    starts = {engine: list(stalls) for engine, stalls in by_engine.items()}
    for age in ages:
        if begun := bisect_right(starts.get(age.engine, []), age.time):
            stall = by_engine[age.engine][starts[age.engine][begun - 1]]
            if not has_recovered(stall):
                stall.end = max(stall.end, min(age.time, stall.start + round(age.value * 1e9)))
    return sorted((each for stalls in by_engine.values() for each in stalls.values()), key=lambda each: each.start)


def places(stacks: str) -> list[Frame]:
    """Where the first process's threads were, which is the one that holds up the step.

    Nothing marks the step's thread. Those that only wait in the standard library count if there is no other.
    """
    threads = list(_threads(stacks.partition("\nProcess ")[0]))
    busy = [frames[-1] for frames in threads if not _WAITING.fullmatch(frames[-1].file)]
    own = ([each for each in frames if not _WAITING.fullmatch(each.file)] for frames in threads)
    return list(dict.fromkeys(busy or [frames[-1] for frames in own if frames]))


def is_logging(frame: Frame) -> bool:
    """Earlier releases of vLLM write through a function that puts their name before each line."""
    return frame.file.endswith("logging/__init__.py") or frame.function == "write_with_prefix"


def _threads(stacks: str) -> Iterator[list[Frame]]:
    """Each thread's frames, the innermost last."""
    for thread in stacks.split("\n Thread ")[1:]:
        if frames := [Frame(*found) for found in _FRAME.findall(thread)]:
            yield frames
