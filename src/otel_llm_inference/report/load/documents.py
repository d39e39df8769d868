"""Reads JSON documents one after another, each on a line or spread over many, in bounded memory."""

import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from otel_llm_inference.report.errors import CannotReport, Fatal
from otel_llm_inference.report.load import files, otlp

MAX_IN_ALL = 2 << 30  # characters, after decompression
MAX_IN_DOCUMENT = 64 << 20
_CHUNK = 1 << 20
_LONGEST_READ = 8 << 20
# An object takes some 70 bytes of memory however short its text. Telemetry's shortest is `{"intValue":"1"},`.
_MIN_OBJECT_CHARACTERS, _SPARE_VALUES = 16, 1_000_000
_MAX_VALUES_PER_KEY = 100  # telemetry's only lists of bare values are a histogram's buckets
_TOO_DENSE = "the JSON from here on has over a million values with next to nothing in them, so it is not telemetry"
# Parsing takes ten times the text's memory, so a long document must soon show a key of OTLP's, Jaeger's or Tempo's.
_MAX_FOREIGN = 4 << 20
_TELEMETRY_KEY = re.compile('"(?:{})"'.format("|".join([*otlp.EXPORT_FIELDS, "spans", "batches"])))
_FOREIGN = f"the JSON that starts here has no spans or metrics in its first {_MAX_FOREIGN >> 20} MiB"
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
# Joining files with `cat` leaves byte-order marks between documents.
# An empty export says nothing, and millions of them would take minutes one by one.
_UP_TO_DOCUMENT = re.compile(r"(?:[\s\ufeff]++|\{\})*+(?=.)", re.DOTALL)
_UNDECODED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")
_BEGUN_WORD = re.compile(r"[-+.\w\\]{0,8}")
_NEXT_DOCUMENT = re.compile(r'\n\ufeff?(?=[{\[])|(?=\{"resource(?:Spans|Metrics|Logs)")')
_NEXT_EXPORT = re.compile(r'(?=\{\s{0,6}"resource(?:Spans|Metrics|Logs)")')
_LONGEST_OPENING = 24
_DECODER = json.JSONDecoder()


class Skipped(NamedTuple):
    """A stand-in for a document that cannot be read."""

    cause: str
    opening: str = ""


class _Fault(Exception):
    """An error in one document, after which reading goes on."""

    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


class Documents:
    """A reader of files' JSON documents, which keeps to one limit on size for all the files."""

    def __init__(self, from_line: Callable[[str], object]) -> None:
        """`from_line` is a quicker reader of a document that fills one line. It returns None to decline."""
        self._from_line = from_line
        self._left = MAX_IN_ALL

    def of(self, path: Path) -> Iterator[tuple[int | None, object]]:
        """Each document, with the line on which it starts. A fault of the whole file raises."""
        try:
            with files.open_text(path) as (stream, unzipped):
                yield from self._parse(path, stream)
                if unzipped and unzipped.was_cut:
                    yield None, Skipped("the gzip file has no end")
        except (OSError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or f"the gzip data is damaged ({error})"
            raise CannotReport(f"{path}: {cause}.") from error

    def _parse(self, path: Path, stream: TextIO) -> Iterator[tuple[int, object]]:
        text, at, line, has_ended, is_dense = "", 0, 1, False, False
        skipping_to: re.Pattern[str] | None = None
        while True:
            found = skipping_to.search(text, at) if skipping_to else _UP_TO_DOCUMENT.match(text, at)
            if found:
                start, skipping_to = found.end(), None
            else:
                start = max(at, len(text) - _LONGEST_OPENING) if skipping_to else len(text)
            line, at = line + text.count("\n", at, start), start
            try:
                decoded = self._document(text, at, line, has_ended) if found else None
            except _Fault as fault:
                yield fault.line, Skipped(fault.cause, text[at : at + 100])
                at, skipping_to = at + 1, _NEXT_DOCUMENT
                continue
            if decoded:
                document, end = decoded
                _check_size(path, line, end - at)
                yield line, document
                is_one_line = text.find("\n", at, end) < 0  # which is far quicker than counting
                line, at = line if is_one_line else line + text.count("\n", at, end), end
            elif is_dense:
                yield line, Skipped(_TOO_DENSE, text[at : at + 100])
                return
            elif has_ended:
                return
            elif len(text) - at > _MAX_FOREIGN and not _TELEMETRY_KEY.search(text, at):
                yield line, Skipped(_FOREIGN, text[at : at + 100])
                at, skipping_to = at + 1, _NEXT_EXPORT  # its own lines may begin with a brace
            else:
                _check_size(path, line, len(text) - at)
                more = self._read(path, stream, max(_CHUNK, len(text) - at))
                text, at, has_ended = text[at:] + more, 0, not more
                # Parsing is what takes the memory. The start is kept, for the sound documents that may come first.
                if is_dense := _is_dense(text):
                    text, has_ended = text[: 2 * _CHUNK], False

    def _document(self, text: str, start: int, line: int, has_ended: bool) -> tuple[object, int] | None:
        """With its end. None if more text is needed."""
        try:
            document, end = self._decode(text, start)
        except json.JSONDecodeError as error:
            if not _ran_out(text, start, error):
                raise _not_json(line, text, start, error) from None
            if not has_ended:
                return None
            if text[start] == "{" and "\n" not in text[start:].rstrip():
                raise _Fault(line, "the last line is cut short") from None
            raise _Fault(line, "the JSON that starts here is never closed") from None
        except (RecursionError, ValueError):
            raise _Fault(line, "the JSON is too deep, or a number too long") from None
        return document, end

    def _decode(self, text: str, start: int) -> tuple[object, int]:
        end = text.find("\n", start) if start == 0 or text[start - 1] == "\n" else -1
        if end > 0 and (document := self._from_line(text[start:end])) is not None:
            return document, end
        return _DECODER.raw_decode(text, start)

    def _read(self, path: Path, stream: TextIO, size: int) -> str:
        """Up to the end of a line, so that a line is parsed once."""
        more = stream.read(size) + stream.readline(_LONGEST_READ)
        self._left -= len(more)
        if self._left < 0:
            raise Fatal(f"{path}: the input is over the limit of {MAX_IN_ALL >> 20:,} MiB. Give fewer files.")
        return more


def _ran_out(text: str, start: int, error: json.JSONDecodeError) -> bool:
    """Whether more text could mend the error. A torn line may have been given a newline since."""
    if text[start] not in "{[":
        return False
    return error.msg.startswith("Unterminated string") or bool(_BEGUN_WORD.fullmatch(text[error.pos :].rstrip()))


def _not_json(line: int, text: str, start: int, error: json.JSONDecodeError) -> _Fault:
    first_line = text[start : start + _CHUNK].partition("\n")[0].rstrip()
    if "\0" in (text[start], text[error.pos : error.pos + 1]):
        return _Fault(line, "there are NUL bytes in place of data, as after a loss of power")
    if text[start] not in "{[":
        return _Fault(line, f"this is not JSON. It starts with {first_line[:30]!r}")
    if len(first_line) > 2 and error.pos >= start + len(first_line) and first_line[-1] not in "{[":
        return _Fault(line, "the JSON on this line is cut short, and it is not the last line")
    line += text.count("\n", start, error.pos)
    if found := _UNDECODED_BYTE.match(text, error.pos):
        return _Fault(line, f"byte 0x{found[1]} is not UTF-8. Save the file as UTF-8")
    return _Fault(line, f"invalid JSON in column {error.colno}: {error.msg.removesuffix(' at')}")


def _check_size(path: Path, line: int, size: int) -> None:
    if size > MAX_IN_DOCUMENT:
        raise CannotReport(
            f"{path}, line {line}: one JSON document is over the limit of {MAX_IN_DOCUMENT >> 20} MiB. "
            "Put each export on a line of its own."
        )


def _is_dense(text: str) -> bool:
    """Whether it has far more values than telemetry of its length. What is inside strings does not count."""
    most_objects = _SPARE_VALUES + len(text) // _MIN_OBJECT_CHARACTERS

    def has_too_many(it: str) -> bool:
        most_values = _SPARE_VALUES + _MAX_VALUES_PER_KEY * it.count(":")
        return it.count("{") + it.count("[") > most_objects or it.count(",") > most_values

    return len(text) > 2 * _CHUNK and has_too_many(text) and has_too_many(_STRING.sub("", text))
