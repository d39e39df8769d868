"""What the fold tells the one who runs it."""

from collections.abc import Callable, Mapping
from typing import Any

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record
from otel_llm_inference.state.crashes import CrashObserver
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.instance import InstanceObserver
from otel_llm_inference.state.preparation import PreparationObserver
from otel_llm_inference.state.server_loops import ServerStallObserver
from otel_llm_inference.state.slowdowns.diagnosis import SlowdownObserver
from otel_llm_inference.state.stalls import StallObserver


class Observer(
    InstanceObserver, PreparationObserver, SlowdownObserver, StallObserver, ServerStallObserver, CrashObserver
):
    """Is told of the moments that leave no lasting mark in the state. Override what is of interest.

    Each part of the state declares the notices that it gives, beside its own code. An observer may read the state, and
    neither changes it nor returns anything to it.
    """

    # Each is called with an event of its type, its time and its process, once the state has taken that event.
    after_events: Mapping[type[events.Event], Callable[[Any, int, int], None]] = {}

    def engine_added(self, engine: Engine) -> None: ...

    def scheduler_ended(self, engine: Engine) -> None: ...

    def engine_forgotten(self, engine: Engine) -> None: ...

    def events_missed(self, next_record: Record) -> None: ...

    def fold_failed(self, error: Exception) -> None:
        """One event, or one piece of a tick, has raised. The fold goes on unless this raises too."""
