"""The values that cross from an engine's process to the reporter.

A fact holds no engine object, no prompt and no token id. Times are monotonic nanoseconds; the journal
stamps each fact with the moment at which it was written. Class names and field order are part of the
journal's format: add new fields last, with a default.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

AttributeValue = str | bool | int | float | Sequence[str] | Sequence[int] | Sequence[float]
Attributes = Mapping[str, AttributeValue]
# A forward call's bucket family and shape (none, if it ran without a graph), padded batch size and padding tokens.
BucketUse = tuple[str, str | None, int | None, int]


class Fact(Struct, array_like=True, tag=True, frozen=True, gc=False):
    """A struct, because one is built and encoded without running any Python."""


class LastingFact(Fact):
    """Kept outside the ring, because everything after it depends on it."""


class HookChanged(LastingFact):
    hook: str
    state: str


class EngineSeen(LastingFact):
    engine: str  # the key that later facts use
    instance: str  # shared by a front end and its data-parallel engines, or by lanes: batches that run side by side
    name: str
    version: str
    model: str
    data_parallel_rank: int = 0


class EngineDescribed(LastingFact):
    engine: str
    topic: str  # layout, settings, or where its `ranks` or data-parallel `engines` are
    values: Attributes


class EngineStopping(Fact):
    engine: str
    error_type: str | None


class ProcessEnding(Fact):
    """A process that ends without this was killed."""

    error_type: str | None


class StartupBegan(LastingFact):
    trace_id: int
    span_id: int
    start: int


class StartupEnded(LastingFact):
    trace_id: int
    engine: str | None
    error: Sequence[str] | None  # type and message, here and below
    end: int | None = None  # if not now


class TaskBegan(Fact):
    """A stretch of start-up or warm-up work, which becomes one span."""

    trace_id: int
    span_id: int
    parent_id: int | None
    name: str
    start: int
    engine: str | None
    rank: int | None


class TaskEnded(Fact):
    span_id: int
    end: int
    attributes: Attributes
    error: Sequence[str] | None


class CompileBegan(Fact):
    trace_id: int
    span_id: int
    parent_id: int | None
    start: int
    kind: str
    stage: str
    engine: str | None
    rank: int | None
    step: int | None
    attributes: Attributes


class CompileEnded(Fact):
    span_id: int
    counted: bool  # false when the compiler looked at the code and left it alone
    attributes: Attributes
    error: Sequence[str] | None
    parts: Sequence[tuple[str, int]] = ()  # a span's name and start; each lasts until the next


class BucketsDeclared(Fact):
    engine: str
    family: str
    shapes: Sequence[str]


class BucketWarmed(Fact):
    engine: str
    rank: int | None
    family: str
    shape: str
    nanoseconds: int


class StepScheduled(Fact):
    """The batch is given as a change from the step before, so a steady step costs the same at any size."""

    engine: str
    number: int
    size: int | None
    joined: Sequence[str]
    left: Sequence[str]
    prefill_tokens: int | None  # none for a plain module's call, which has no requests and no scheduler
    decode_tokens: int | None


class StepExecuted(Fact):
    """One worker's host time for a step."""

    engine: str
    number: int
    rank: int
    start: int
    end: int
    error: Sequence[str] | None
    buckets: Sequence[BucketUse] = ()
    tokens: int = 0


class StepCompleted(Fact):
    """The scheduler has a step's output. `joined` and `left` change the set of requests that got tokens."""

    engine: str
    number: int
    joined: Sequence[str]
    left: Sequence[str]
    output_tokens: int | None  # none where sampling is out of sight
    skipped: int = 0  # step numbers since its last step that went to the engine's other lanes


class QueuesChanged(Fact):
    engine: str
    running: int
    waiting: int
    swapped: int | None = None
    is_resting: bool = False  # it is paused or asleep, or its requests wait for more input

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.swapped) and not self.is_resting


class RosterRestated(Fact):
    """Written now and then, so that the end of a journal can be read without its beginning."""

    engine: str
    batch: Sequence[str]
    receivers: Sequence[str]
    rows: Mapping[str, tuple[int | None, int, int, int]]  # prompt tokens, outputs, device and host blocks
    outputs_are_tokens: bool


class Resynchronised(Fact):
    """After a gap: these requests are alive, and batches and holdings are about to be restated in full."""

    engine: str
    requests: Sequence[str]


class RequestReceived(Fact):
    """The front end's view of a new request."""

    engine: str
    request: str
    client_id: str | None
    arrival: int
    trace_headers: Mapping[str, str] | None
    operation: str | None = None  # where it knows better than the scheduler


class RequestAnswered(Fact):
    """The front end's view of a request's end. To the scheduler, a stop string looks like an abort."""

    engine: str
    request: str
    reason: str
    output_tokens: int | None
    error_type: str | None = None
    input_tokens: int | None = None  # of all a session's chunks
    is_refusal: bool = False  # no scheduler has it, or will get it


class RequestQueued(Fact):
    engine: str
    request: str
    operation: str
    prompt_tokens: int | None  # none if it is only told at the end
    max_tokens: int | None
    is_session: bool = False  # its input comes in chunks, and the scheduler's counts are those of one chunk


class RequestAdmitted(Fact):
    """The request joins the batch: for the first time, or again after a preemption."""

    engine: str
    request: str
    step: int
    cached_tokens: int  # tokens that it does not have to compute
    prompt_tokens: int | None = None


class RequestPreempted(Fact):
    engine: str
    request: str
    step: int
    mode: str
    computed_tokens: int
    blocks: int | None
    largest_holder: str | None
    largest_holder_blocks: int | None


class RequestMeasured(Fact):
    """Told just before the end, by an engine that keeps its counts on the device. Its steps count no output."""

    engine: str
    request: str
    prompt_tokens: int | None
    output_tokens: int
    last_token: int | None
    device_bytes: int | None  # the most that it held
    host_bytes: int | None


class RequestFinished(Fact):
    engine: str
    request: str
    reason: str
    output_tokens: int
    computed_tokens: int


class BlockSized(LastingFact):
    engine: str
    bytes: int  # of one block, summed over the engine's ranks


class PoolChanged(Fact):
    engine: str
    tier: str
    active: int
    cached: int
    free: int
    reserved: int
    fill: float | None = None


class CacheBytesChanged(Fact):
    """A cache that has no blocks and no limit."""

    engine: str
    device: int
    host: int | None


class HoldingsChanged(Fact):
    engine: str
    blocks: Mapping[str, Sequence[int]]  # request -> its device, shared and host blocks now


class BlocksMoved(Fact):
    """Totals since the engine started."""

    engine: str
    to_host: int
    to_device: int


class DumpWorked(Fact):
    """A process's totals: its engine threads' time in the input dump, and the records that were dropped."""

    nanoseconds: int
    queue_full: int
    write_failed: int
