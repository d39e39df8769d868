"""What a process tells of itself so that a slowdown can be given its cause."""

from collections.abc import Sequence

from otel_llm_inference.journal.events.base import Event, LastingEvent


class GilHeld(Event, tag=76):
    """The GIL was hard to get, while a thread that runs no engine's loop used most of Python's CPU time."""

    thread: str  # its name
    frames: Sequence[tuple[str, int, str]]  # file, line and function, the innermost last
    since: int
    waited: int  # for how long the watchdog has waited for the GIL since then


class GpuSeen(LastingEvent, tag=77):
    """The GPU, or MIG instance, on which a worker runs its steps."""

    engine: str
    rank: int
    uuid: str  # CUDA's, with no prefix
