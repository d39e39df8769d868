"""How figures read, in the terminal and on the page."""

from datetime import UTC, datetime, timedelta

from otel_llm_inference.log import printable
from otel_llm_inference.text import duration as duration
from otel_llm_inference.text import listed as listed
from otel_llm_inference.text import share as share
from otel_llm_inference.text import shortened as shortened


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"


def precise(seconds: float) -> str:
    """Three figures, where two runs may be compared."""
    value, unit = (seconds, "s") if seconds >= 0.9995 else (seconds * 1000, "ms")
    return f"{rate(value)} {unit}"


def rate(value: float) -> str:
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def figure(value: float | None, unit: str) -> str:
    """A cell of the request table."""
    if value is None:
        return "-"
    if unit == "s":
        return duration(value) if value else "0"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"


def size(bytes: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if bytes >= 1 << shift:
            return f"{bytes / (1 << shift):,.1f} {unit}"
    return f"{bytes} B"


def shortened_id(id: str, most: int) -> str:
    """Ids often differ only at their end."""
    return id if len(id) <= most else f"{id[: (most - 3) // 2]}...{id[-((most - 2) // 2) :]}"


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.strip("\n").split("\n")))


def moment(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)


def timestamp(nanoseconds: int) -> str:
    return moment(nanoseconds).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def pool_size(blocks: int, block_size: int | None, reserved: int) -> str:
    """One reserved block goes unsaid: vLLM's flag counts its null block. That of transformers leaves its own out."""
    words = counted(blocks, "block") + (f" of {counted(block_size, 'token')}" if block_size else "")
    return f"{words} ({blocks - reserved:,} for requests, {reserved:,} reserved)" if 1 < reserved < blocks else words
