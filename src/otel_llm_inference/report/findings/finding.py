"""One thing that a recording shows."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
MOST_LISTED = 3  # examples in the evidence


@dataclass(frozen=True)
class Finding:
    name: str
    severity: Severity
    summary: str
    evidence: list[str]
    advice: str
    count: int
    seconds: float | None = None  # the time that it cost, where that is known
    stack: str | None = None
    waiting: float = 0  # those seconds summed over the requests that waited, by which findings are ranked
