"""A process and its engines, from the hooks' states to the end."""

from otel_llm_inference.journal.events.base import Attributes, Event, LastingEvent
from otel_llm_inference.redaction import redacted_name


class HookChanged(LastingEvent, tag=1):
    hook: str
    state: str


class EngineSeen(LastingEvent, tag=2):
    engine: str  # the key that later events use
    instance: str  # shared by a front end and its data-parallel engines, or by lanes: batches that run side by side
    name: str
    version: str
    model: str
    data_parallel_rank: int = 0

    def __post_init__(self) -> None:
        """Any engine's model can be named by a URL with a password or a signature."""
        self.model = redacted_name(self.model)


class EngineDescribed(LastingEvent, tag=3):
    engine: str
    topic: (
        str  # layout, settings, its `server` if that is not seen, or where its `ranks` or data-parallel `engines` are
    )
    values: Attributes

    def __post_init__(self) -> None:
        self.values = {
            name: redacted_name(each) if isinstance(each, str) else each for name, each in self.values.items()
        }


class EngineStopping(Event, tag=4):
    engine: str
    error_type: str | None
    device_fault: str = ""
    message: str = ""  # the error's, without values


class EngineLost(Event, tag=7):
    """Its front end stops because the engine has died."""

    engine: str


class EngineDiscarded(Event, tag=70):
    """The program has let go of it, and lives on."""

    engine: str


class ChildKilled(Event, tag=8):
    """As its parent found it."""

    engine: str
    pid: int
    name: str


class ProcessEnding(Event, tag=5):
    """A process that ends without this was killed."""

    error_type: str | None
    device_fault: str = ""
    message: str = ""  # the error's, without values


class DumpWorked(Event, tag=6):
    """A process's totals: its engine threads' time in the input dump, and the records that were dropped."""

    nanoseconds: int
    queue_full: int
    write_failed: int
