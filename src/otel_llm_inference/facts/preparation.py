"""Start-up, warm-up and compiles."""

from collections.abc import Sequence

from otel_llm_inference.facts.base import Attributes, Fact, LastingFact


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
