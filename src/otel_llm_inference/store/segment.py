"""One file of a store: an SQLite database of chunks, indexed by time and by request id."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from otel_llm_inference.store import contents, copies
from otel_llm_inference.store.contents import Chunk, Damaged, Preamble

SUFFIX = ".sqlite"
VERSION = 1
_APPLICATION = int.from_bytes(b"oLLM")
_WAIT_SECONDS = 5  # for the other side's transaction
# A write-ahead log is mapped into memory, so a full disk would raise SIGBUS. It does not work over NFS either.
# Without a sync, a commit survives a kill, and the last ones may not survive a power cut.
_SCHEMA = f"""
PRAGMA synchronous = OFF;
BEGIN;
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
CREATE TABLE reporters (reporter TEXT PRIMARY KEY, preamble BLOB NOT NULL);
CREATE TABLE chunks (
    reporter TEXT, number INTEGER, since INTEGER, until INTEGER, clock_step INTEGER, is_last INTEGER,
    request_count INTEGER, names BLOB, requests BLOB, incidents BLOB, metrics BLOB
);
CREATE INDEX by_time ON chunks (until, since, reporter, number, is_last, request_count, length(incidents));
COMMIT;
"""


class TooNew(Damaged):
    """The error for a file that a later release wrote."""


class Place(NamedTuple):
    """Where a chunk is, and what it covers."""

    reporter: str
    number: int
    since: int
    until: int
    is_last: bool
    request_count: int
    has_spans: bool
    row: int
    path: Path


_PLACE = "SELECT reporter, number, since, until, is_last, request_count, length(incidents), rowid FROM chunks"
_PlaceRow = tuple[str, int, int, int, int, int, int, int]


class Writer:
    """A new file that is being written. It raises OSError or sqlite3.Error."""

    def __init__(self, path: Path) -> None:
        path.touch(0o600, exist_ok=False)  # SQLite gives its journal the same mode
        self.path = path
        try:
            self._database = sqlite3.connect(path, timeout=_WAIT_SECONDS, check_same_thread=False)
            self._database.executescript(_SCHEMA)
        except sqlite3.Error:
            path.unlink()
            raise

    def add(self, chunks: Sequence[Chunk], preamble: bytes | None) -> None:
        """These are one reporter's. They are written whole or not at all."""
        with self._database as database:
            if preamble:
                database.execute("REPLACE INTO reporters VALUES (?, ?)", (chunks[0].reporter, preamble))
            database.executemany(f"INSERT INTO chunks VALUES ({', '.join('?' * 11)})", map(astuple, chunks))

    def close(self) -> None:
        self._database.close()


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    """Open for writing where that is allowed, since a commit that a kill cut short must be rolled back."""
    path = copies.plain(path)
    try:
        with closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", timeout=_WAIT_SECONDS, uri=True)
        ) as database:
            database.execute("PRAGMA trusted_schema = OFF")
            application, version = (
                database.execute(f"PRAGMA {it}").fetchone()[0] for it in ("application_id", "user_version")
            )
            if application != _APPLICATION:
                raise sqlite3.DatabaseError("this is not a recording of otel-llm-inference")
            if version > VERSION:
                raise TooNew(
                    f"this has format {version}, and this release reads up to {VERSION}. Upgrade otel-llm-inference"
                )
            yield database
    except (sqlite3.Error, UnicodeDecodeError, msgspec.ValidationError) as error:
        raise Damaged(copies.what_spoilt(path) or f"{error!s:.100}") from None


def places(path: Path, naming: Sequence[str] = ()) -> list[Place]:
    """Of all its chunks, or of those that may have a request with one of these ids."""
    where = f" WHERE {' OR '.join(['instr(names, ?)'] * len(naming))}" if naming else ""
    with _opened(path) as database:
        rows = database.execute(_PLACE + where, [*map(contents.checksum, naming)]).fetchall()
        return [Place._make((*row, path)) for row in msgspec.convert(rows, list[_PlaceRow])]


def preambles(path: Path) -> dict[str, Preamble]:
    with _opened(path) as database:
        rows = database.execute("SELECT reporter, preamble FROM reporters").fetchall()
    return {reporter: contents.unpack(packed, Preamble) for reporter, packed in rows}


def chunks(path: Path, rows: Sequence[int]) -> list[Chunk]:
    """They are fetched at once, because the reporter cannot write while the file is being read."""
    with _opened(path) as database:
        query = f"SELECT {', '.join(Chunk.__struct_fields__)} FROM chunks WHERE rowid = ?"
        found = [database.execute(query, (row,)).fetchone() for row in rows]
        return msgspec.convert(found, list[Chunk], strict=False)
