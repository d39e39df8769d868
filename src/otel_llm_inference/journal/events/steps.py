"""Forward steps, and the queues and batches that they come from."""

from collections.abc import Mapping, Sequence

from otel_llm_inference.journal.events.base import Event, LastingEvent
from otel_llm_inference.journal.events.cache import BlocksChanged

# A forward call's bucket family and shape (none, if it ran without a graph), padded batch size and padding tokens.
BucketUse = tuple[str, str | None, int | None, int]
# A KV cache group's tokens in a block, the most blocks that a request's tokens take, and how many it takes besides.
GroupNeeds = tuple[int, int | None, int]


class StepScheduled(Event, tag=40):
    """The batch is given as a change from the step before. One that ends or is preempted has left already."""

    engine: str
    number: int
    size: int | None
    joined: Sequence[str]
    left: Sequence[str]
    prefill_tokens: int | None  # none for a plain module's call, which has no requests and no scheduler
    decode_tokens: int | None
    began: int = 0  # when the scheduler set about it, if that is seen
    prefills: Mapping[str, int] = {}  # whose the prefill tokens are
    is_aside: bool = False  # only those run, and the rest of the batch sits it out


class InputsEncoded(Event, tag=72):
    """The images, video or audio that a step runs through an encoder. This follows the step's being scheduled."""

    engine: str
    number: int
    tokens: Mapping[str, Sequence[int]]  # by request, how many tokens each of its inputs becomes


class StepExecuted(Event, tag=41):
    """One worker's host time for a step."""

    engine: str
    number: int
    rank: int
    start: int
    end: int
    error: Sequence[str] | None  # its type, its device fault, and its message without values
    buckets: Sequence[BucketUse] = ()
    tokens: int = 0


class StepCompleted(Event, tag=42):
    """The scheduler has a step's output."""

    engine: str
    number: int
    output_tokens: int | None  # none where sampling is out of sight
    without_output: Sequence[str] = ()  # those of its batch that got no token
    arrived: int = 0  # when its result did. If that is not seen, the worker's call has waited for it
    awaited: int = 0  # when the wait for the device began, if that was inside the worker's call


class NothingScheduled(Event, tag=48):
    """With no step in flight, the scheduler has found nothing that can run. That holds until the next step."""

    engine: str


class LoopThreadSeen(Event, tag=46):
    """The thread that runs the scheduler."""

    engine: str
    native_id: int


class StackSampled(Event, tag=47):
    """Only while the reporter asks, which it does during a slowdown."""

    native_id: int  # of its thread
    frames: Sequence[tuple[str, int, str]]  # file, line and function, the innermost last


class StepTimedOnDevice(Event, tag=45):
    engine: str
    number: int
    rank: int
    nanoseconds: int


class LimitsDescribed(LastingEvent, tag=49):
    """What stops a scheduler from admitting requests."""

    engine: str
    batch_slots: int
    token_budget: int
    spare_blocks: int = 0  # that it keeps free
    splits_prompts: bool = True
    is_in_order: bool = True  # of arrival
    chunk_tokens: int = 0  # a chunk that does not end its prompt is cut to a multiple of this
    groups: Sequence[GroupNeeds] = ()
    hit_blocks: int = 0  # that a cache hit can add to those, since a cached Mamba state is copied and not continued


class QueuesChanged(Event, tag=43):
    engine: str
    running: int
    waiting: int
    swapped: int | None = None
    is_resting: bool = False  # it is paused or asleep, or its requests wait for more input
    lacks_blocks: bool | None = None  # from a scheduler that says whether it turned a request away for that

    @property
    def is_empty(self) -> bool:
        return not (self.running or self.waiting or self.swapped)


class Snapshot(Event, tag=44):
    """The scheduler's state, so that a journal can be read after a gap, or without its beginning."""

    engine: str
    batch: Sequence[str]  # of the last step scheduled
    started: Mapping[str, tuple[int | None, int]] = {}  # prompt and output tokens
    blocks: BlocksChanged | None = None  # of all holders
    live: Sequence[str] | None = None  # every request, if an end may have been missed and they are not too many
