"""What a request carries so that its time can be explained. The `attribution` package fills it in."""

from collections.abc import Mapping

from msgspec import Struct

QUEUED, PREEMPTED, RUNNING = "queued", "preempted", "running"
MAX_CULPRITS = 3  # that are named for one request
MIN_DELAY_NS = 1_000_000


class Culprit:
    """A request as one that may delay others. It outlives the request, which may end long before its victims do."""

    __slots__ = ("caused", "id", "prompt_tokens", "rank", "sampling_time", "since", "tenant", "until", "work")

    def __init__(self, id: str, tenant: str | None, since: int, prompt_tokens: int | None = None) -> None:
        self.id, self.tenant, self.since, self.prompt_tokens = id, tenant, since, prompt_tokens
        self.until: int | None = None  # when it could last delay anyone
        self.rank: int | None = None  # its data-parallel rank, where it is a culprit in another rank's books
        self.caused = 0.0  # nanoseconds, summed over its victims
        self.work: dict[str, float] = {}  # the nanoseconds that it added to steps, by kind of work
        self.sampling_time = 0.0  # the part of those that its sampling options added after its prefill

    def add_work(self, added: Mapping[str, float]) -> None:
        for kind, nanoseconds in added.items():
            self.work[kind] = self.work.get(kind, 0) + nanoseconds

    @property
    def main_work(self) -> str:
        return max(self.work, key=self.work.__getitem__, default="prefill")


class Mark(Struct, gc=False):
    """How much each culprit had been charged for one kind of delay when a stretch began."""

    total: float
    charged: Mapping[Culprit, float]


class Stretch(Struct, gc=False):
    """A time that a request spent queued, running or preempted. It lasts until the next one starts."""

    kind: str
    start: int
    marks: dict[str, Mark] = {}  # by kind of delay, while it lasts
    shares: dict[str, list[tuple[Culprit, float]]] = {}  # the largest culprits' shares of each, once it has ended
    options: dict[str, float] = {}  # what each sampling option that it did not ask for added to its steps
    prefill_end: int = 0
    prefill_tokens: int = 0
    own_prefill: float = 0  # its own share of what prefills added to its steps
    tokens_again: int = 0  # that it had computed before a preemption


class Account:
    """One request's stretches and, once those are settled, its parts and the delays that others caused it."""

    __slots__ = ("_delays", "culprit", "parts", "step_time", "stretches")

    def __init__(self, culprit: Culprit) -> None:
        self.culprit = culprit  # this request itself
        self.stretches: list[Stretch] = []
        self.parts: dict[str, float] = {}  # nanoseconds
        self.step_time = 0.0  # its share of the steps that it was in
        self._delays: dict[tuple[Culprit, str], float] = {}

    def add(self, part: str, nanoseconds: float) -> None:
        if nanoseconds > 0:
            self.parts[part] = self.parts.get(part, 0) + nanoseconds

    def blame(self, shares: list[tuple[Culprit, float]], part: str, nanoseconds: float) -> None:
        for culprit, share in shares:
            self._delays[culprit, part] = self._delays.get((culprit, part), 0) + share * nanoseconds

    def delayed_by(self) -> list[tuple[Culprit, str, float]]:
        """The largest delays in any one part, with no request named twice: its culprit, the part, and how much."""
        found: dict[tuple[str, int | None], tuple[Culprit, str, float]] = {}
        for (culprit, part), amount in sorted(self._delays.items(), key=lambda each: -each[1]):
            is_known = culprit.id or culprit.rank is not None
            if is_known and amount >= MIN_DELAY_NS and len(found) < MAX_CULPRITS:
                found.setdefault((culprit.id, culprit.rank), (culprit, part, amount))
        return list(found.values())
