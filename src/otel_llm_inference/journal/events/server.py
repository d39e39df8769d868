"""An API server's own work."""

from collections.abc import Mapping, Sequence

from otel_llm_inference.journal.events.base import Event

LOOP_TICK_NS = 100_000_000


class OutputsHandedOn(Event, tag=50):
    """The server takes up one batch of one engine's outputs, to hand each to the task that answers its client."""

    engine: str
    worked: int  # nanoseconds, on the batch before
    example: str | None  # one of its requests
    firsts: Sequence[str]  # those that have had no output before
    gaps: Sequence[tuple[int, int]]  # nanoseconds since the others' last output, and how many had it then


class RequestHandedOn(Event, tag=51):
    """The server has done with a request whose answer another process records."""

    engine: str
    request: str


class ServerWorked(Event, tag=52):
    engine: str | None  # none if the server cannot tell, here and below
    activity: str
    nanoseconds: int


class LoopLagged(Event, tag=53):
    engine: str | None
    lags: Sequence[int]  # by how much each tick of a timer was late


class RequestRejected(Event, tag=54):
    """The HTTP layer answered with an error before any engine was asked."""

    engine: str | None
    client_id: str | None
    arrival: int
    trace_headers: Mapping[str, str] | None
    operation: str
    status: int
    tenant: str | None = None


class ServerReplied(Event, tag=58):
    """With a whole answer, or with the end of a stream."""

    engine: str
    requests: Sequence[str]
    status: int
    has_failed: bool = False  # the server raised an error, maybe after its stream had begun
