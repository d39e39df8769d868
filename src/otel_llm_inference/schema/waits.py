"""What a thread can spend a part of start-up on, and how a span lists that."""

from collections import Counter
from collections.abc import Mapping

from otel_llm_inference.schema import attr, registry

CPU, CPU_WAIT, DISK, NETWORK, HUB_REQUEST, HUB_DOWNLOAD, SUBPROCESS, PEER, OTHER = registry.ATTRIBUTES[
    attr.WAIT_KINDS
].values
MAX_PLACES = 8

Waits = Mapping[tuple[str, str], float]  # seconds, by kind and line


def bounded(waits: Waits) -> list[tuple[str, str, float]]:
    """The longest first. Each kind keeps its whole time, but only the longest waits keep their lines."""
    kept: dict[tuple[str, str], float] = {}
    kinds = Counter[str]()
    for at, (kind, place) in enumerate(sorted(waits, key=waits.__getitem__, reverse=True)):
        key = kind, place if at < MAX_PLACES or not kinds[kind] else ""
        kept[key] = kept.get(key, 0) + waits[kind, place]
        kinds[kind] += 1
    rows = [(kind, place, round(seconds, 3)) for (kind, place), seconds in kept.items() if seconds >= 0.001]
    return sorted(rows, key=lambda row: -row[2])


def as_attributes(waits: Waits) -> dict[str, list[str] | list[float]]:
    if not (rows := bounded(waits)):
        return {}
    kinds, places, seconds = zip(*rows, strict=True)
    return {attr.WAIT_KINDS: list(kinds), attr.WAIT_PLACES: list(places), attr.WAIT_SECONDS: list(seconds)}
