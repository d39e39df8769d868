"""Who can be blamed for a delay: a request, the call that it is part of, and its tenant."""

from collections.abc import Mapping

from msgspec import Struct

QUEUEING, INTERFERING = range(2)  # which of a culprit's sums a delay counts in


class Party(Struct, eq=False, gc=False, kw_only=True):
    """One that is charged for delays. It outlives its requests, which may end long before their victims do."""

    until: int | None = None  # when it could last delay anyone
    live: int = 0  # its requests that still can


class Tenant(Party):
    """A tenant, from its first request until it has been idle for long enough to be forgotten."""

    name: str


class Call(Party):
    """All the sequences of one response, such as the inputs of a batch or the samples of a prompt. Most have one."""

    id: str  # of its longest prompt's request
    response_id: str | None = None
    tenant: Tenant | None = None
    key: object = None  # by which its later sequences find it
    sequences: int = 0
    prompt_tokens: int | None = None
    rank: int | None = None  # its data-parallel rank, where it is a culprit in another rank's books
    work: dict[str, float] = {}  # the nanoseconds that it added to steps, by kind of work

    def note_prompt(self, id: str, tokens: int | None) -> None:
        if (tokens or 0) > (self.prompt_tokens or 0):
            self.id, self.prompt_tokens = id, tokens

    def add_work(self, added: Mapping[str, float]) -> None:
        for kind, nanoseconds in added.items():
            self.work[kind] = self.work.get(kind, 0) + nanoseconds

    @property
    def main_work(self) -> str:
        return max(self.work, key=self.work.__getitem__, default="prefill")


class Culprit(Struct, eq=False, gc=False):
    """A request as one that may delay others."""

    id: str
    call: Call
    has_ended: bool = False
    queueing: float = 0.0  # the nanoseconds that it caused, summed over its victims
    interference: float = 0.0  # likewise
    sampling_time: float = 0.0  # what its sampling options added to steps after its prefill
