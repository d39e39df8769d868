"""A record on disk: `incident.json`, and the end of each process's journal, gzipped."""

import fcntl
import gzip
import io
import json
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from otel_llm_inference.blackbox import location
from otel_llm_inference.journal import layout, tail
from otel_llm_inference.journal.storage import File
from otel_llm_inference.journal.tail import Tail

VERSION = 1
INCIDENT = "incident.json"
MAX_KEPT = {"crash": 16, "stall": 8}
MAX_INCIDENT_BYTES = 1 << 24


class Record(NamedTuple):
    """A black-box record, as read from disk."""

    folder: Path
    incident: dict[str, Any]  # empty for a launch's own folder, which no reporter has closed
    journals: list[Tail]
    problems: list[str]


def tails_in(launch: Path) -> dict[str, bytes]:
    """The end of each journal in a launch's folder, by its name."""
    tails = {}
    for journal in launch.glob(f"*{layout.SUFFIX}"):
        with suppress(FileNotFoundError, ValueError), closing(File(os.open(journal, os.O_RDONLY))) as file:
            tails[journal.name] = tail.cut(file)
    return tails


def keep(
    tails: Mapping[str, bytes],
    box: Path,
    kind: str,
    cause: str,
    stacks: str = "",
    when: float | None = None,
    details: Sequence[str] = (),
) -> Path:
    """`details` are sentences from the reporter, which has seen more steps than the journals' ends hold."""
    moment = time.gmtime(when)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime(f"{kind}-%Y%m%d-%H%M%S-", moment), dir=box))
    try:
        for name, data in tails.items():
            _write(folder / f"{name}.gz", gzip.compress(data, 4))
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", moment)
        incident = {"version": VERSION, "kind": kind, "time": stamp, "cause": cause, "stacks": stacks}
        _write(folder / INCIDENT, json.dumps(incident | {"details": list(details)}, indent=1).encode())
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    older = sorted(each for each in box.glob(f"{kind}-[0-9]*-*") if each != folder and _is_ours(each))
    for each in older[: max(0, len(older) + 1 - MAX_KEPT[kind])]:
        shutil.rmtree(each, ignore_errors=True)
    return folder


def _is_ours(folder: Path) -> bool:
    """By its name, since a reporter that was killed while it wrote has left no incident."""
    return location.is_private(folder) and re.fullmatch(r"\w+-\d{8}-\d{6}-\w{8}", folder.name) is not None


def _write(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)


def journals_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob(f"*{layout.SUFFIX}"), *folder.glob(f"*{layout.SUFFIX}.gz")])


def find(folder: Path, depth: int = 2) -> Iterator[Path]:
    """The folders with journals, at or under this one."""
    if journals_in(folder):
        yield folder
    elif depth:
        for inner in sorted(folder.glob("*/")):
            yield from find(inner, depth - 1)


def is_running(folder: Path) -> bool:
    """Another process holds a journal's lock. Its id would not tell: each container counts from 1."""
    for path in folder.glob(f"*{layout.SUFFIX}"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return True
    return False


def recency(folder: Path) -> tuple[str, bool]:
    """By the time in a record's name, which copying keeps, or else its last write. In one second, a crash is last."""
    if named := re.search(r"-(\d{8}-\d{6})-", folder.name):
        return named[1], folder.name.startswith("crash-")
    written = max(each.stat().st_mtime for each in journals_in(folder))
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(written)), False


def load(folder: Path) -> Record:
    """Whatever can be read is read. Raises ValueError for a record that a later release wrote."""
    record = Record(folder, {}, [], [])
    try:
        with (folder / INCIDENT).open("rb") as file:
            record.incident.update(json.loads(file.read(MAX_INCIDENT_BYTES)).items())
    except FileNotFoundError:
        pass
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        record.problems.append(f"{INCIDENT} is skipped: {error}")
    if (version := record.incident.get("version", VERSION)) != VERSION:
        raise ValueError(f"{folder / INCIDENT} has version {version!r}, and this release reads version {VERSION}")
    for path in journals_in(folder):
        try:
            with path.open("rb") as file:
                source = _inflate(file, path, record.problems) if path.suffix == ".gz" else file
                record.journals.append(tail.read(source))
        except (OSError, ValueError, TypeError, LookupError, RecursionError, zlib.error) as error:
            record.problems.append(f"{path.name} is skipped: {error}")
    return record


def _inflate(file: io.BufferedReader, path: Path, problems: list[str]) -> io.BytesIO:
    most, inflater = 2 * (layout.RING_OFFSET + layout.MAX_TAIL_BYTES), zlib.decompressobj(wbits=31)
    data = inflater.decompress(file.read(most), most)
    if not inflater.eof:
        problems.append(f"{path.name} is cut short, so its last steps may be missing")
    return io.BytesIO(data)
