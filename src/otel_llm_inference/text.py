"""Text for spans and messages. Outsiders' is made safe to export."""

import hashlib
import re
from collections.abc import Iterable

NAME_CHARACTERS = 200
# A guard of torch's that tests a tensor's shape, and not a value that happens to be called `batch_size`.
SIZE_GUARD = re.compile(r"\b(?:size|stride|rank) mismatch|\.(?:size|stride)\(\)\[")
_LIBRARY_FOLDER = re.compile(r'[^"]*(-packages|/lib/python[\d.]+)/')


def encodable(text: str) -> str:
    """One lone surrogate would make the exporter drop a whole batch."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def name(text: str) -> str:
    """An id or a model's name, cut to a bounded length in a way that keeps different ones apart."""
    text = encodable(text)
    if len(text) <= NAME_CHARACTERS:
        return text
    return f"{text[: NAME_CHARACTERS - 17]}~{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def duration(seconds: float) -> str:
    if seconds >= 99.95:
        return f"{seconds:,.0f} s"
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    if seconds >= 0.00995 or not seconds:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds * 1000:.1f} ms" if seconds >= 0.00005 else "<0.1 ms"


def shorten_paths(text: str) -> str:
    """Leave out where a library is installed. The text is a path, or a line that has one in double quotes."""
    return _LIBRARY_FOLDER.sub("", text)


def share(part: float, whole: float) -> str:
    fraction = part / whole if whole else 0
    return "under 1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def listed(things: Iterable[object], most: int = 6, last: str = " and ") -> str:
    words = [shortened(str(each)) for each in things]
    if len(words) > most:
        return f"{', '.join(words[:most])} and {len(words) - most:,} more"
    return last.join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
