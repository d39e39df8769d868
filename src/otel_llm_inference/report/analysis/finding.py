"""What a finding is, and the findings' public names. `--help` imports this, so it imports little."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from otel_llm_inference.report.wording import listed

if TYPE_CHECKING:
    from otel_llm_inference.report.analysis.tuning.tuner import Plan
    from otel_llm_inference.report.model.requests import Request
    from otel_llm_inference.report.model.telemetry import Span

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
MAX_LISTED = 3  # examples in the evidence
# Within a severity, these come first, in this order. The rest go by the waiting that they caused.
GRAVEST = ("crash", "failed-startup", "stall", "leak")
NAMES = (
    *GRAVEST,
    "late-compile",
    "eager-fallback",
    "recompile",
    "recompile-limit",
    "slow-step",
    "preemption",
    "failed-request",
    "abandoned-request",
    "expired-lease",
    "failed-transfer",
    "slow-server",
    "preprocessing",
    "failed-step",
    "failed-command",
    "warmup-gap",
    "incomplete-data",
    "compile-cache-miss",
    "slow-startup",
    "unused-bucket",
    "large-holder",
    "overload",
    "imbalance",
    "no-kv-cache",
    "blocking-generate",
    "too-many-threads",
    "queueing",
    "interference",
    "prefix-cache",
    "speculation",
    "runaway-output",
    "corrupted-output",
    "slo",
)
ANY = "any"


@dataclass(frozen=True)
class Finding:
    """One thing that a recording shows, with its evidence and what to do about it."""

    name: str
    severity: Severity
    summary: str
    evidence: list[str]
    advice: str
    count: int
    seconds: float | None = None  # the time that it cost, where that is known
    stack: str | None = None
    waiting: float = 0  # those seconds summed over the requests that waited, by which findings are ranked
    part: str | None = None  # of requests' time, if the advice is for time lost there
    plan: "Plan | None" = None  # what the advice is predicted to do, if a replay tested it


class About(str):
    """A line of a finding, with the requests that it names or the span that has their ids.

    The text alone cannot tell the page what to link to, since it cuts long ids short and clients reuse ids.
    """

    subjects: "tuple[Request | Span, ...]"

    def __new__(cls, line: str, *subjects: "Request | Span") -> Self:
        made = super().__new__(cls, line)
        made.subjects = subjects
        return made


def examples(requests: Sequence["Request"]) -> list[str]:
    """A line of evidence, if there are any."""
    some = requests[:MAX_LISTED]
    return [About(f"Among them: {listed(each.id for each in some)}.", *some)] if some else []
