"""Turns the journals of launches that were killed outright, reporter and all, into records."""

import shutil
from contextlib import closing, suppress
from pathlib import Path

from otel_llm_inference.blackbox import history, location, record
from otel_llm_inference.journal import layout
from otel_llm_inference.journal.post import Post
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.settings import Settings


def sweep(settings: Settings) -> None:
    roots = {location.path(settings), Path(settings.journal_dir or location.path(settings))}
    name = f"{location.LAUNCH_PREFIX}*"
    for launch in [each for root in roots for pattern in (name, f"{name}/{name}") for each in root.glob(pattern)]:
        with suppress(OSError, ValueError):  # it is another release's, or another reporter has just removed it
            if location.is_private(launch):
                _salvage(launch, settings)
                if launch.parent not in roots:
                    launch.parent.rmdir()


def _is_abandoned(launch: Path) -> bool:
    journals = list(launch.glob(f"*{layout.SUFFIX}"))
    for path in journals:
        with closing(JournalReader(path)) as reader:
            if not reader.writer_gone():
                return False
    return bool(journals)


def _salvage(launch: Path, settings: Settings) -> None:
    with closing(Post.of(launch)) as post:
        if not (post.take() and _is_abandoned(launch)):
            return
        journals = record.load(launch).journals
        if any(engine.was_at_work for engine in history.of_engines(journals, 1)):
            last = max(journal.epoch + each.time for journal in journals for each in journal.records)
            cause = "the engine was killed together with its reporter"
            record.keep(launch, location.make(settings), "crash", cause, when=last / 1e9)
        shutil.rmtree(launch)
