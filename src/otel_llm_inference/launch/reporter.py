"""What an engine's process knows of the reporter that it starts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from otel_llm_inference.settings import Settings

Providers = tuple[Any, Any]  # of tracers and of meters


class Reporter(Protocol):
    """A running reporter, in a process or on a thread."""

    def finish(self, seconds: float) -> None: ...


class InThread(NamedTuple):
    """How to run the reporter in this process."""

    start: Callable[[Path, Settings, Providers], Reporter]
    providers: Providers  # a caller's own, which another process cannot reach
