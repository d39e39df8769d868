"""A stretch of time, as a user writes it."""

import re
import time
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from otel_llm_inference.report.wording import shortened

NEVER = (1 << 63) - 1
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d{1,6}(?:\.\d{1,3})?) ?(s|m|h|d)"


class Window(NamedTuple):
    """Nanoseconds since the epoch. It has the requests that ended after the first, and by the second."""

    since: int = 0
    until: int = NEVER


WHOLE = Window()


def length(text: str) -> int:
    """Of a text such as 90s, 10m or 1h30m."""
    if not re.fullmatch(f"(?:{_AMOUNT} ?)+", text := text.strip().lower(), re.ASCII) or len(text) > 40:
        raise ValueError(f"{shortened(text)!r} is not a length of time such as 90s, 10m, 1h30m or 2d.")
    return round(sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text)) * 1e9)


def moment(text: str, now: int) -> int:
    """A time with no zone is local, and one with no date is the last time that it was so late."""
    text = text.strip()
    if text.lower() == "now":
        return NEVER
    if re.fullmatch(f"-?(?:{_AMOUNT} ?)+(?:ago)?", text, re.ASCII | re.IGNORECASE):
        return max(1, now - length(text.lower().removeprefix("-").removesuffix("ago")))
    plain = re.sub(r"\s*(UTC|GMT|z)$", "Z", text, flags=re.IGNORECASE)
    has_no_date = re.match(r"\d{1,2}:", plain)
    try:
        found = datetime.fromisoformat(f"{date.today()} {'0' * (plain[1] == ':')}{plain}" if has_no_date else plain)
        if has_no_date:
            today = datetime.fromtimestamp(now / 1e9, UTC).astimezone(found.tzinfo).date()
            found = datetime.combine(today, found.timetz())
            found -= timedelta(days=found.timestamp() > now / 1e9 + 3600)
        return min(NEVER, max(1, round(found.timestamp() * 1e6) * 1000))
    except (ValueError, OverflowError):
        examples = "14:05, 2026-01-31T14:05:00Z, 20m (ago) or now"
        raise ValueError(f"{shortened(text)!r} is not a time such as {examples}.") from None


def parse(last: str | None, since: str | None, until: str | None) -> Window:
    now = time.time_ns()
    if last is not None and since is not None:
        raise ValueError("Give --last or --since, not both.")
    end = NEVER if until is None else moment(until, now)
    start = max(1, min(now, end) - length(last)) if last is not None else 0 if since is None else moment(since, now)
    if start >= min(now, end):
        raise ValueError("The window must begin before it ends, and before now.")
    return Window(start, end)


def of_range(text: str) -> Window:
    """Such as 14:00..14:10. Either side may be left out."""
    since, _, until = text.partition("..")
    return parse(None, since or None, until or None)
