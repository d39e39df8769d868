"""One forward step."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests.compile_wait import CompileWait
from otel_llm_inference.state.steps.workload import Workload


class Step(Struct, eq=False):
    """One forward pass, from when it is scheduled."""

    scheduled: events.StepScheduled
    number: int
    is_plain: bool  # a plain module's call, with no requests and no scheduler
    time: int
    requests: tuple[str, ...]  # empty if they are not known
    workload: Workload
    option_users: Mapping[str, Sequence[str]] = {}  # the requests that ask for each sampling option
    chunks: Mapping[str, Workload] = {}  # each prefill's part of the workload
    peers: Sequence[Workload] = ()  # what other data-parallel ranks ran in the same pass
    pacer: int | None = None  # which of those should take longest, unless this rank's own work should
    usual: int = 0  # the time that such a step takes
    blocked_by: str = "other"  # why it had no room for more requests
    start: int | None = None  # of its workers' calls, as is the end
    end: int = 0
    times: tuple[int, int] | None = None  # from when it could start until its result arrived
    is_complete: bool = False  # the scheduler has its output
    error: Sequence[str] | None = None  # as in `StepExecuted`
    returned: dict[int, int] = {}  # rank -> its time
    buckets: Sequence[events.BucketUse] = ()
    compiles: int = 0
    compile_wait: CompileWait | None = None
    incident: str | None = None  # stall or crash
    # Where data-parallel ranks step together:
    collective: tuple[int, int] | None = None  # from when until when it waited for the others, if that was long
    rank_waits: tuple[tuple[int | None, int], ...] = ()  # each such wait in its time: for which rank, and how long
    device_free: int = 0  # when the dummy batches before it ended
    may_take: int = 0  # with a prefill on another host, whose cached tokens are not known

    @property
    def tokens(self) -> int:
        return self.workload.prefill_tokens + self.workload.decode_tokens

    @property
    def error_message(self) -> str:
        """Empty if it did not raise, and in an older journal."""
        return self.error[2] if self.error and len(self.error) > 2 else ""

    @property
    def batch_in_words(self) -> str:
        return f"a batch of {self.scheduled.size or 'unknown size'}"
