"""One forward step."""

from collections.abc import Sequence

from msgspec import Struct

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests.compile_wait import CompileWait
from otel_llm_inference.state.slowdowns.pace import Workload


class Step(Struct, eq=False):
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
