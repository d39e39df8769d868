"""Signs that an engine is set up or called in a way that wastes its time from the first step."""

from otel_llm_inference.journal.events.base import Event, LastingEvent


class TokensRepeated(Event, tag=91):
    """Each step of this request computed its whole sequence, for want of a KV cache. This comes before its end."""

    engine: str
    request: str
    tokens: int  # that an earlier step had computed already
    uses_cache: bool  # the call asked for a cache, so it is the model that keeps none


class ClientsLeftWaiting(Event, tag=92):
    """A blocking call with one prompt has returned, and other clients of its web server have had no answer yet."""

    engine: str
    clients: int
    waited: int  # nanoseconds of the call, summed over those clients
    nanoseconds: int  # that the call took
    caller: str  # the function, file and line that made it


class ThreadPoolSeen(LastingEvent, tag=93):
    """The threads with which torch computes on the CPU in the recording process, at its first step."""

    engine: str
    threads: int
    is_passive: bool  # OpenMP is told to put them to sleep between operations, and not to let them spin
    local_ranks: int  # on this host, if a launcher such as torchrun says so
