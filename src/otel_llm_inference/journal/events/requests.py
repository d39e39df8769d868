"""A request's way through an engine."""

from collections.abc import Mapping

from otel_llm_inference.journal.events.base import Event


class RequestReceived(Event, tag=30):
    """The front end's view of a new request."""

    engine: str
    request: str
    client_id: str | None
    arrival: int
    trace_headers: Mapping[str, str] | None
    operation: str | None = None  # where it knows better than the scheduler
    group: str | None = None  # shared by the samples of one prompt
    lora: str | None = None
    is_served: bool = False  # this process will say when it hands the end on
    is_streamed: bool = False  # and each output before that
    preparation: Mapping[str, int] = {}  # nanoseconds, by the server's activity
    lag_before: int = 0  # its event loop was held up for so long just before it read the request
    tenant: str | None = None
    awaits_reply: bool = False  # its HTTP reply may yet be an error, or end in one
    is_unstreamed: bool = False  # its client gets nothing until that reply
    is_reply_timed: bool = False  # its server will say when that reply ended
    awaits_status: bool = False  # and when its status was sent, which is yet to happen
    paused: int = 0  # nanoseconds for which its server held it back, because the engine was paused
    session: str | None = None  # the conversation that its client says it belongs to


class RequestAnswered(Event, tag=31):
    """The front end's view of a request's end. To the scheduler, a stop string looks like an abort."""

    engine: str
    request: str
    reason: str
    output_tokens: int | None
    error_type: str | None = None
    input_tokens: int | None = None  # of all a session's chunks
    is_refusal: bool = False  # no scheduler has it, or will get it


class RequestQueued(Event, tag=32):
    engine: str
    request: str
    operation: str
    prompt_tokens: int | None  # none if it is only known at the end
    max_tokens: int | None
    is_session: bool = False  # its input comes in chunks, and the scheduler's counts are those of one chunk
    priority: int | None = None
    ignores_eos: bool = False
    min_tokens: int = 0  # before which nothing stops it


class SamplingDescribed(Event, tag=73):
    """The request has sampling options that can lengthen its steps. This follows its being queued."""

    engine: str
    request: str
    logprobs: int | None = None  # how many alternatives it asks for with each output token
    prompt_logprobs: int | None = None  # and with each token of its prompt
    has_penalties: bool = False  # or another logits processor that is run for its row alone
    is_structured: bool = False


class RequestSplit(Event, tag=56):
    """It is one half of a request whose prefill and decode run on different engines. This follows its being queued."""

    engine: str
    request: str
    half: str  # prefill or decode
    prefill_id: str | None  # the id of the first half, if it is known
    lease_seconds: float  # for which a connector may keep its blocks after its end


class LeasesRenewed(Event, tag=57):
    engine: str
    seconds: Mapping[str, float]  # from now, by request


class RequestAdmitted(Event, tag=33):
    """The request joins the batch. That is an admission if it is new or was preempted."""

    engine: str
    request: str
    step: int
    cached_tokens: int  # tokens that it does not have to compute
    prompt_tokens: int | None = None  # for a reader that has not seen it arrive
    loaded_tokens: int = 0  # of the cached, those that a connector brings


class RequestsHeld(Event, tag=37):
    """All the waiting requests that the scheduler passes over for a reason of their own, whatever room it has."""

    engine: str
    reasons: Mapping[str, str]  # grammar, lora or kv_transfer; kv_blocks for a prefill that stands half done


class RequestPreempted(Event, tag=34):
    engine: str
    request: str
    step: int
    mode: str
    computed_tokens: int
    blocks: int | None
    largest_holder: str | None
    largest_holder_blocks: int | None
    cause: str = "memory"  # or priority, or pause


class RequestMeasured(Event, tag=35):
    """Recorded just before the end, by an engine that keeps its counts on the device. Its steps count no output."""

    engine: str
    request: str
    prompt_tokens: int | None
    output_tokens: int
    last_token: int | None
    device_bytes: int | None  # the most that it held
    host_bytes: int | None


class RequestFinished(Event, tag=36):
    engine: str
    request: str
    reason: str
    output_tokens: int
    computed_tokens: int
    drafts: tuple[int, int] | None = None  # its drafted and its accepted tokens, if its engine counted any
