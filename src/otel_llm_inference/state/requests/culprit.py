"""Who can be blamed for a delay: a request, the call that it is part of, and its tenant."""

from collections.abc import Mapping

QUEUEING, INTERFERING = range(2)  # the places in `Culprit.caused`


class Party:
    """One that is charged for delays. It outlives its requests, which may end long before their victims do."""

    __slots__ = ("live", "since", "until")

    def __init__(self, since: int) -> None:
        self.since = since
        self.until: int | None = None  # when it could last delay anyone
        self.live = 0  # its requests that still can


class Tenant(Party):
    """A tenant, from its first request until it has been idle for long enough to be forgotten."""

    __slots__ = ("name",)

    def __init__(self, name: str, since: int) -> None:
        super().__init__(since)
        self.name = name


class Call(Party):
    """All the sequences of one response, such as the inputs of a batch or the samples of a prompt. Most have one."""

    __slots__ = ("id", "key", "prompt_tokens", "rank", "response_id", "sequences", "tenant", "work")

    def __init__(self, id: str, since: int, response_id: str | None = None, tenant: Tenant | None = None) -> None:
        super().__init__(since)
        self.id, self.response_id, self.tenant = id, response_id, tenant  # the id of its longest prompt's request
        self.key: object = None  # by which its later sequences find it
        self.sequences = 0
        self.prompt_tokens: int | None = None
        self.rank: int | None = None  # its data-parallel rank, where it is a culprit in another rank's books
        self.work: dict[str, float] = {}  # the nanoseconds that it added to steps, by kind of work

    def note_prompt(self, id: str, tokens: int | None) -> None:
        if (tokens or 0) > (self.prompt_tokens or 0):
            self.id, self.prompt_tokens = id, tokens

    def add_work(self, added: Mapping[str, float]) -> None:
        for kind, nanoseconds in added.items():
            self.work[kind] = self.work.get(kind, 0) + nanoseconds

    @property
    def main_work(self) -> str:
        return max(self.work, key=self.work.__getitem__, default="prefill")


class Culprit:
    """A request as one that may delay others."""

    __slots__ = ("call", "caused", "has_ended", "id", "sampling_time")

    def __init__(self, id: str, call: Call) -> None:
        self.id, self.call = id, call
        self.has_ended = False
        self.caused = [0.0, 0.0]  # nanoseconds of queueing and of interference, summed over its victims
        self.sampling_time = 0.0  # what its sampling options added to steps after its prefill
