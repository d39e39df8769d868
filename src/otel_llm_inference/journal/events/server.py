"""An API server's own work."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from otel_llm_inference.journal.events.base import Event

LOOP_TICK_NS = 100_000_000
LOOP_RECORD_NS = 20 * LOOP_TICK_NS


class ThreadWait(Struct, array_like=True, gc=False):
    """All the time for which an HTTP request waited for one kind of the server's threads."""

    part: str  # of a request's time
    nanoseconds: int
    holders: Sequence[tuple[str, str | None, int]]  # each one's response id, its tenant and its share of that time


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
    thread: int = 0  # the native id of the loop's thread. With it, the next record is due within LOOP_RECORD_NS
    serves_http: bool = False


class LoopBlocked(Event, tag=96):
    """Another thread has seen that a running event loop's timer is overdue. It says so again while that lasts."""

    engine: str | None
    thread: int
    serves_http: bool
    since: int
    frames: Sequence[tuple[str, int, str]]  # file, line and function, the innermost last
    waits_for_log: bool  # it is writing, and its stdout or stderr is full


class LoopStopped(Event, tag=97):
    """The program no longer runs this event loop, so its silence means nothing."""

    thread: int


class RequestRejected(Event, tag=54):
    """Before any engine was asked, the HTTP layer answered with an error, or the client hung up."""

    engine: str | None
    client_id: str | None
    arrival: int
    trace_headers: Mapping[str, str] | None
    operation: str
    status: int | None  # none if the client hung up
    tenant: str | None = None
    lag_before: int = 0  # the event loop was held up for so long just before it read the request
    thread_waits: Sequence[ThreadWait] = ()


class ReplyBegan(Event, tag=71):
    """The server has sent the status of a stream whose requests the engine already had."""

    engine: str
    requests: Sequence[str]


class ServerReplied(Event, tag=58):
    """With a whole answer, or with the end of a stream."""

    engine: str
    requests: Sequence[str]
    status: int
    has_failed: bool = False  # the server raised an error, maybe after its stream had begun
    ended: int = 0  # when its last byte was sent, or its status if that is all that is known
    has_hung_up: bool = False  # its client left before even the status was sent
    thread_waits: Sequence[ThreadWait] = ()
