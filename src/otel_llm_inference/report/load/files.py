"""Finds the files of a recording, and opens them as text whatever their compression and encoding."""

import gzip
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.model.recorded import AS_AFTER_CAP
from otel_llm_inference.store import copies, segment

_OF_TELEMETRY = re.compile(r"[^.].*\.(json|jsonl|ndjson|sqlite)(\.gz)?", re.IGNORECASE)
_SEGMENT = re.compile(r"(traces|metrics)-(\d{6})\.jsonl(\.gz)?")
_ZSTD = b"\x28\xb5\x2f\xfd"
_PROTOBUF_EXPORT = re.compile(rb"\0...\n", re.DOTALL)  # a length, and the tag of the first field


def find(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the segments and JSON files directly in it. A file that is named twice is read once."""
    found: dict[Path, Path] = {}
    for path in paths:
        try:
            path.stat()  # a mistyped name is an error, where a file that cannot be read is only skipped
            for file in _in_folder(path) if path.is_dir() else [path]:
                found.setdefault(file.absolute(), file)
        except OSError as error:
            raise CannotReport(f"{path}: {error.strerror}.") from error
    return list(found.values())


def _in_folder(folder: Path) -> list[Path]:
    files = sorted(each for each in folder.iterdir() if _OF_TELEMETRY.fullmatch(each.name) and each.is_file())
    if files:
        return files
    inner = max((each.parent for each in folder.glob("*/*-000001.*")), default=None)
    hint = f" Name one recording, such as {inner}." if inner else ""
    raise CannotReport(
        f"{folder}: there is no .sqlite file in this folder, and no .json, .jsonl or .ndjson, plain or .gz.{hint}"
    )


def is_stored(file: Path) -> bool:
    """Whether it is a store's file, whatever it has been named. A pipe is not looked into, as that would use it up."""
    return file.name.removesuffix(".gz").endswith(segment.SUFFIX) or (file.is_file() and copies.is_copy(file))


def is_segment(file: Path) -> bool:
    return bool(_SEGMENT.fullmatch(file.name))


def gaps(files: Sequence[Path]) -> Iterator[str]:
    """`run` removes segments from the middle of a recording that reaches its size cap."""
    numbers: defaultdict[tuple[Path, str], set[int]] = defaultdict(set)
    for file in files:
        if match := _SEGMENT.fullmatch(file.name):
            numbers[file.parent, match[1]].add(int(match[2]))
    for (folder, signal), present in numbers.items():
        if absent := max(present) - len(present):
            yield f"{folder}: {absent:,} of {max(present):,} {signal} files are missing, {AS_AFTER_CAP}"


class Unzipped(io.RawIOBase):
    """A gzip stream that gives what there is of a file still being written, and remembers that it had no end."""

    def __init__(self, zipped: io.BufferedReader) -> None:
        self._file = gzip.GzipFile(fileobj=zipped)
        self.was_cut = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.was_cut else self._file.readinto1(buffer)
        except EOFError:
            self.was_cut = True
            return 0


@contextmanager
def open_text(path: Path) -> Iterator[tuple[TextIO, Unzipped | None]]:
    """A byte that cannot be decoded comes out as an escape that JSON forbids, so the reader can name its line."""
    with open(path, "rb") as file:
        unzipped = Unzipped(file) if file.peek(2).startswith(copies.GZIP) else None
        data = io.BufferedReader(unzipped, 1 << 20) if unzipped else file
        head = (start := data.peek(512))[:8]
        if start.startswith(copies.MAGIC):
            raise CannotReport(f"{path}: a .sqlite recording cannot be read from a pipe. Write it to a file.")
        if copies.is_archive(start):
            raise CannotReport(f"{path}: this is an archive. Unpack it first.")
        # The Collector puts a length of four bytes before each export that is compressed or in protobuf.
        if _ZSTD in (head[:4], head[4:]):
            raise CannotReport(f"{path}: this is compressed with zstd. Only plain and gzip files can be read.")
        if _PROTOBUF_EXPORT.match(head):
            raise CannotReport(
                f"{path}: this is not text. The Collector's file exporter needs `format: json` and no compression."
            )
        # NUL bytes in place of lost data say nothing of the encoding.
        yield io.TextIOWrapper(data, json.detect_encoding(head.lstrip(b"\0")), "backslashreplace"), unzipped
