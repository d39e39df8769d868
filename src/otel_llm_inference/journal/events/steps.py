"""Forward steps, and the queues and batches that they come from."""

from collections.abc import Mapping, Sequence

from otel_llm_inference.journal.events.base import Event

# A forward call's bucket family and shape (none, if it ran without a graph), padded batch size and padding tokens.
BucketUse = tuple[str, str | None, int | None, int]


class StepScheduled(Event):
    """The batch is given as a change from the step before, so a steady step costs the same at any size."""

    engine: str
    number: int
    size: int | None
    joined: Sequence[str]
    left: Sequence[str]
    prefill_tokens: int | None  # none for a plain module's call, which has no requests and no scheduler
    decode_tokens: int | None


class StepExecuted(Event):
    """One worker's host time for a step."""

    engine: str
    number: int
    rank: int
    start: int
    end: int
    error: Sequence[str] | None
    buckets: Sequence[BucketUse] = ()
    tokens: int = 0


class StepCompleted(Event):
    """The scheduler has a step's output. `joined` and `left` change the set of requests that got tokens."""

    engine: str
    number: int
    joined: Sequence[str]
    left: Sequence[str]
    output_tokens: int | None  # none where sampling is out of sight
    skipped: int = 0  # step numbers since its last step that went to the engine's other lanes


class QueuesChanged(Event):
    engine: str
    running: int
    waiting: int
    swapped: int | None = None
    is_resting: bool = False  # it is paused or asleep, or its requests wait for more input

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.swapped) and not self.is_resting


class RosterRestated(Event):
    """Written now and then, so that the end of a journal can be read without its beginning."""

    engine: str
    batch: Sequence[str]
    receivers: Sequence[str]
    rows: Mapping[str, tuple[int | None, int, int, int]]  # prompt tokens, outputs, device and host blocks
    outputs_are_tokens: bool


class Resynchronised(Event):
    """After a gap: these requests are alive, and batches and holdings are about to be restated in full."""

    engine: str
    requests: Sequence[str]
