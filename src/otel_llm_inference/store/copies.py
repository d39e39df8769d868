"""A store's file after it has been moved about: zipped, cut short, or taken for text."""

import functools
import gzip
import tempfile
import zlib
from pathlib import Path
from typing import IO

from otel_llm_inference.store.contents import Damaged

MAGIC = b"SQLite format 3\0"
GZIP = b"\x1f\x8b"
MAX_UNZIPPED_BYTES = 2 << 30
_WIDE_MAGIC = MAGIC.decode().encode("utf-16-le")
_HEAD_BYTES = 16 << 10  # enough for the schema, which has line ends and bytes that are not UTF-8
_REPLACED = "\N{REPLACEMENT CHARACTER}".encode()


def _head(path: Path, unzipped: bool = False) -> bytes:
    with (gzip.open if unzipped else open)(path, "rb") as file:
        return file.read(_HEAD_BYTES)


def is_copy(path: Path) -> bool:
    """Whether it is one, or was before it was spoilt."""
    try:
        head = _head(path, _head(path).startswith(GZIP))
    except (OSError, EOFError, zlib.error):
        return False
    return MAGIC in head or _WIDE_MAGIC in head


def is_archive(head: bytes) -> bool:
    """Of zip or tar."""
    return head.startswith(b"PK\3\4") or head[257:263] in (b"ustar\0", b"ustar ")


def plain(path: Path) -> Path:
    """SQLite cannot read a zipped file, so that has an owner-only copy until the process ends."""
    try:
        is_zipped = _head(path).startswith(GZIP)
        return Path(_unzipped(path.absolute(), path.stat().st_mtime_ns).name) if is_zipped else path
    except EOFError:
        raise Damaged("this gzip file is cut short. Copy it again") from None
    except (gzip.BadGzipFile, zlib.error):
        raise Damaged("this gzip file is damaged. Copy it again") from None
    except OSError as error:
        raise Damaged(str(error.strerror)) from None


@functools.cache
def _unzipped(path: Path, version: int) -> IO[bytes]:
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    try:
        with gzip.open(path) as zipped:
            while piece := zipped.read(1 << 20):
                if copy.tell() >= MAX_UNZIPPED_BYTES:
                    raise Damaged(f"this unzips to over {MAX_UNZIPPED_BYTES >> 30} GiB. Unzip it yourself")
                copy.write(piece)
        copy.flush()
    except BaseException:
        copy.close()
        raise
    return copy


def what_spoilt(path: Path) -> str | None:
    """Of a file that SQLite refuses, if its first bytes and its size show that."""
    try:
        head, size = _head(path), path.stat().st_size
    except OSError:
        return None
    if not head:
        return "this is empty, as when the command that was to write it failed"
    if is_archive(head):
        return "this is an archive. Unpack it first"
    is_recoded = head.count(_REPLACED) > 2 or head.count(b"\r\n") == head.count(b"\n") > 0
    if _WIDE_MAGIC in head or (MAGIC in head and is_recoded):
        return "this was rewritten as text, as by a terminal or PowerShell's `>`. Use `save --out FILE`, and copy that"
    if not head.startswith(MAGIC):
        problem = "there is text before the recording, as after `2>&1`" if MAGIC in head else "this is not a recording"
        return f"{problem}. It starts with {head[:60].decode(errors='replace')!r}"
    written = int.from_bytes(head[16:18]) * int.from_bytes(head[28:32])  # the size of a page, and their number
    return f"this is cut short, at {size:,} of {written:,} bytes. Copy it again" if size < written else None
