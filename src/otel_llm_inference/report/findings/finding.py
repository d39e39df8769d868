"""One thing that a recording shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.wording import listed

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
MAX_LISTED = 3  # examples in the evidence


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


def examples(requests: Sequence[Request]) -> list[str]:
    """A line of evidence, if there are any."""
    return [f"Among them: {listed(each.id for each in requests[:MAX_LISTED])}."] if requests else []
