"""A process and its engines, from the hooks' states to the end."""

from otel_llm_inference.facts.base import Attributes, Fact, LastingFact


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


class DumpWorked(Fact):
    """A process's totals: its engine threads' time in the input dump, and the records that were dropped."""

    nanoseconds: int
    queue_full: int
    write_failed: int
