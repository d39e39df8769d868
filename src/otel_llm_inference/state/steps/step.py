"""One forward step, and the work that it was given."""

from collections.abc import Sequence
from math import floor, log

from msgspec import Struct

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests.compile_wait import CompileWait

# Below these, attention costs next to nothing.
_FREE_CONTEXT, _FREE_PAIRS = 2048, 1 << 19
_FINE, _COARSE = 1 / log(1.2), 1 / log(1.4)


class Workload(Struct, gc=False):
    """What a step was asked to compute. Steps of nearly the same workload have the same `cell`."""

    prefill_tokens: int
    decode_tokens: int
    context: int  # tokens in the KV cache of the whole batch
    pairs: int  # of a prefill token and one that it attends to
    sizes: tuple[int, int, int, int] = (0, 0, 0, 0)
    cell: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        tokens, decode, context, pairs = self.sizes = (
            self.prefill_tokens + self.decode_tokens or 1,
            self.decode_tokens + 8,
            self.context + _FREE_CONTEXT,
            self.pairs + _FREE_PAIRS,
        )
        self.cell = (
            floor(log(tokens) * _FINE),
            floor(log(decode) * _COARSE),
            floor(log(context) * _COARSE),
            floor(log(pairs) * _COARSE),
        )


class Step(Struct, eq=False):
    """One forward pass, from when it is scheduled."""

    scheduled: events.StepScheduled
    number: int
    is_plain: bool  # a plain module's call, with no requests and no scheduler
    time: int
    requests: tuple[str, ...]  # empty if they are not known
    workload: Workload
    usual: int = 0  # the time that such a step takes
    blocked_by: str = "other"  # why it had no room for more requests
    start: int | None = None  # of its workers' calls, as is the end
    end: int = 0
    times: tuple[int, int] | None = None  # from when it could start until its result arrived
    is_complete: bool = False  # the scheduler has its output
    error: Sequence[str] | None = None
    returned: dict[int, int] = {}  # rank -> its time
    buckets: Sequence[events.BucketUse] = ()
    compiles: int = 0
    compile_wait: CompileWait | None = None
    incident: str | None = None  # stall or crash

    @property
    def tokens(self) -> int:
        return self.workload.prefill_tokens + self.workload.decode_tokens

    @property
    def batch_in_words(self) -> str:
        return f"a batch of {self.scheduled.size or 'unknown size'}"
