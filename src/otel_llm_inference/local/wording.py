"""How figures and sections read in the terminal."""

from collections.abc import Iterable

from otel_llm_inference.log import printable

Section = tuple[str, Iterable[str]]
_HEADING_WIDTH = 11


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"


def size(bytes: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if bytes >= 1 << shift:
            return f"{bytes / (1 << shift):,.1f} {unit}"
    return f"{bytes} B"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def lay_out(sections: Iterable[Section]) -> str:
    """A section with no lines is left out. Every line is escaped here, whoever wrote its parts."""
    return "\n".join(
        f"  {'' if index else heading:<{_HEADING_WIDTH}}{printable(line)}"
        for heading, lines in sections
        for index, line in enumerate(lines)
    )
