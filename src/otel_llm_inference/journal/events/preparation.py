"""Start-up, warm-up and compiles."""

from collections.abc import Sequence

from otel_llm_inference.journal.events.base import Attributes, Event, LastingEvent


class StartupBegan(LastingEvent, tag=10):
    trace_id: int
    span_id: int
    start: int


class StartupEnded(LastingEvent, tag=11):
    trace_id: int
    engine: str | None
    error: Sequence[str] | None  # type and message, here and below
    end: int | None = None  # if not now


class StartupFailed(Event, tag=101):
    """An error has left one of a start-up's calls in this process. Something further out may yet catch it."""

    trace_id: int
    error: Sequence[str]
    is_second_hand: bool  # it only says that another process has failed
    caused_by: str
    frames: Sequence[tuple[str, int, str]]  # file, line and function, the innermost last
    role: str | None
    rank: int | None


class StartupWaited(Event, tag=102):
    """How a process spent a part of start-up that is in no task."""

    trace_id: int
    waits: Sequence[tuple[str, str, float]]  # the kind of wait, its line and its seconds


class TaskBegan(Event, tag=12):
    """A stretch of start-up or warm-up work, which becomes one span."""

    trace_id: int
    span_id: int
    parent_id: int | None
    name: str
    start: int
    engine: str | None
    rank: int | None


class TaskEnded(Event, tag=13):
    span_id: int
    end: int
    attributes: Attributes
    error: Sequence[str] | None


class CompileBegan(Event, tag=14):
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


class CompileEnded(Event, tag=15):
    span_id: int
    counted: bool  # false when the compiler looked at the code and left it alone
    attributes: Attributes
    error: Sequence[str] | None
    parts: Sequence[tuple[str, int]] = ()  # a span's name and start; each lasts until the next


class BucketsDeclared(Event, tag=16):
    engine: str
    family: str
    shapes: Sequence[str]


class BucketWarmed(Event, tag=17):
    engine: str
    rank: int | None
    family: str
    shape: str
    nanoseconds: int


class WarmupLeftGap(LastingEvent, tag=80):
    """The scheduler may send more in one dimension than the largest warmed bucket holds."""

    engine: str
    family: str
    dimension: str
    largest: int
    limit: int

    @property
    def in_words(self) -> str:
        name = self.dimension
        return f"{self.family} buckets reach {name}={self.largest}, but the scheduler may send {name}={self.limit}"
