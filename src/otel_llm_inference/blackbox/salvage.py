"""Turns the journals of launches that were killed outright, reporter and all, into records."""

import shutil
from contextlib import closing, suppress
from pathlib import Path

from otel_llm_inference.blackbox import history, location, record
from otel_llm_inference.journal import layout, tail
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.log import logger, printable
from otel_llm_inference.settings import Settings


def sweep(settings: Settings, own: Path) -> None:
    """`own` is this reporter's launch. A process cannot see its own lock, and drops it by looking."""
    roots = {location.path(settings), location.of_journals(settings)}
    name = f"{location.LAUNCH_PREFIX}*"
    for launch in [each for root in roots for pattern in (name, f"{name}/{name}") for each in root.glob(pattern)]:
        with suppress(OSError, ValueError):  # it is a later release's, or another reporter has just removed it
            if launch.name != own.name and location.is_private(launch) and _is_abandoned(launch):
                _salvage(launch, settings)
                if launch.parent not in roots:
                    launch.parent.rmdir()


def _is_abandoned(launch: Path) -> bool:
    journals = list(launch.glob(f"*{layout.SUFFIX}"))
    for path in journals:
        with path.open("rb") as file:
            tail.header(file.read(layout.HEADER_BYTES))  # it refuses a later release's
    return bool(journals) and not record.is_running(launch)


def _salvage(launch: Path, settings: Settings) -> None:
    with closing(Heartbeat.of(launch)) as heartbeat:
        if not (heartbeat.take() and _is_abandoned(launch)):
            return
        journals = record.load(launch).journals
        if any(engine.was_at_work for engine in history.of_engines(journals, 1)):
            last = max(journal.epoch + each.time for journal in journals for each in journal.records)
            cause = "the engine was killed together with its reporter"
            kept = record.keep(record.tails_in(launch), location.make(settings), "crash", cause, when=last / 1e9)
            logger.warning("%s", printable(f"In an earlier launch {cause}. See: {location.command_to_read(kept)}"))
        shutil.rmtree(launch)
