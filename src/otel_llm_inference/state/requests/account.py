"""One request's time, as stretches of waiting and running, and the parts that they come to."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, TOKEN_BUDGET
from otel_llm_inference.state.attribution.blame import NAMED, Culprit, Mark
from otel_llm_inference.state.attribution.timeline import Timeline

# The timeline's columns. `ADDED` is what prefills add to steps, and `ADDED_IF_OPEN` that of steps with room for more.
COMPILE, SLOWDOWN, ADDED, ADDED_IF_OPEN, FOR_BLOCKS, FOR_SLOTS, FOR_BUDGET, PER_MEMBER, RESTING = COLUMNS = range(9)
COLUMN_OF = {KV_BLOCKS: FOR_BLOCKS, BATCH_SLOTS: FOR_SLOTS, TOKEN_BUDGET: FOR_BUDGET}
QUEUED, PREEMPTED, RUNNING = "queued", "preempted", "running"
INTERFERENCE, LORA = "interference", "lora"
_WAITS = *COLUMN_OF.items(), (INTERFERENCE, ADDED_IF_OPEN)
MIN_DELAY_NS = 1_000_000
Holds = Sequence[tuple[int, str | None]]


class Stretch(Struct, gc=False):
    kind: str
    start: int
    marks: dict[str, Mark] = {}  # by what is blamed, until it ends
    shares: dict[str, list[tuple[Culprit, float]]] = {}  # from then on
    prefill_end: int = 0
    prefill_tokens: int = 0
    own_prefill: float = 0  # of what prefills added to its steps
    tokens_again: int = 0  # that it had computed before a preemption


class Account:
    __slots__ = ("_delays", "culprit", "parts", "step_time", "stretches")

    def __init__(self, culprit: Culprit) -> None:
        self.culprit = culprit
        self.stretches: list[Stretch] = []
        self.parts: dict[str, float] = {}
        self.step_time = 0.0  # its share of its steps
        self._delays: dict[tuple[Culprit, str], float] = {}

    def delayed_by(self) -> list[tuple[Culprit, str, float]]:
        """Each other request once, with the part in which it cost most."""
        found: dict[Culprit, tuple[Culprit, str, float]] = {}
        for (culprit, part), amount in sorted(self._delays.items(), key=lambda each: -each[1]):
            if amount >= MIN_DELAY_NS and len(found) < NAMED:
                found.setdefault(culprit, (culprit, part, amount))
        return list(found.values())

    def add(self, part: str, nanoseconds: float) -> None:
        if nanoseconds > 0:
            self.parts[part] = self.parts.get(part, 0) + nanoseconds

    def settle(self, stretch: Stretch, end: int, timeline: Timeline, holds: Holds) -> None:
        if stretch.kind == RUNNING:
            self._ran(stretch, end, timeline)
            return
        amounts: dict[str, float] = {}
        since, reason = stretch.start, None
        for time, next_reason in *holds, (end, None):
            if (until := min(time, end)) > since:
                if reason is None:
                    self._waited(stretch.kind, since, until, timeline, amounts)
                else:
                    self.add(f"queue.{reason}", until - since)
                    amounts[reason] = amounts.get(reason, 0) + until - since
                since = until
            reason = next_reason
        for reason, amount in amounts.items():
            part = reason if reason == INTERFERENCE else f"queue.{reason}"
            self._blame(stretch, reason, PREEMPTED if stretch.kind == PREEMPTED and reason != LORA else part, amount)

    def _waited(self, kind: str, start: int, end: int, timeline: Timeline, amounts: dict[str, float]) -> None:
        spent = timeline.between(start, end)
        rest = end - start - self._add_pauses(spent)
        for reason, column in _WAITS:
            if amount := spent[column]:
                amounts[reason] = amounts.get(reason, 0) + amount
                if kind == QUEUED:
                    self.add(reason if reason == INTERFERENCE else f"queue.{reason}", amount)
                    rest -= amount
        self.add("queue.other" if kind == QUEUED else PREEMPTED, rest)

    def _ran(self, stretch: Stretch, end: int, timeline: Timeline) -> None:
        middle = min(max(stretch.start, stretch.prefill_end), end)
        first, second = timeline.between(stretch.start, middle), timeline.between(middle, end)
        own = min(stretch.own_prefill, first[ADDED])
        prefill = middle - stretch.start - self._add_pauses(first) - (first[ADDED] - own)
        is_all_again = stretch.tokens_again and stretch.prefill_tokens <= stretch.tokens_again + 1
        again = prefill if is_all_again else prefill * stretch.tokens_again / (stretch.prefill_tokens or 1)
        self.add(PREEMPTED, again)
        self.add("prefill", prefill - again)
        self.add("decode", end - middle - self._add_pauses(second) - second[ADDED])
        self.add(INTERFERENCE, interference := first[ADDED] - own + second[ADDED])
        self._blame(stretch, INTERFERENCE, INTERFERENCE, interference)
        self.step_time += own + first[PER_MEMBER] + second[PER_MEMBER]

    def _add_pauses(self, spent: Sequence[float]) -> float:
        if not (paused := spent[COMPILE] + spent[SLOWDOWN] + spent[RESTING]):
            return 0
        self.add("compile", spent[COMPILE])
        self.add("slowdown", spent[SLOWDOWN])
        self.add("queue.other", spent[RESTING])
        return paused

    def _blame(self, stretch: Stretch, reason: str, part: str, amount: float) -> None:
        for culprit, share in stretch.shares.get(reason, ()):
            self._delays[culprit, part] = self._delays.get((culprit, part), 0) + share * amount
