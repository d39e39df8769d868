"""The child process that an engine's watchdog finds dead, and for which it then has the others killed."""

import signal
from collections.abc import Sequence
from multiprocessing.process import BaseProcess

from otel_llm_inference import launch
from otel_llm_inference.journal.events import ChildKilled, EngineLost
from otel_llm_inference.patching.hook import Call
from otel_llm_inference.patching.hot import ById

_watched: ById[tuple[str, Sequence[BaseProcess], Sequence[str]]] = ById()


def attach_watchdog(watchdog: object, engine: str, children: Sequence[BaseProcess], names: Sequence[str]) -> None:
    _watched.attach(watchdog, (engine, children, names))


def check_children(call: Call) -> None:
    """Before the watchdog's own check, which this process may not outlive."""
    engine, children, names = _watched.get(id(call.instance), ("", (), ()))
    for child, name in zip(children, names, strict=False):
        if child.pid is not None and (code := child.exitcode or 0) < 0:
            launch.record(ChildKilled(engine, child.pid, name))
            if -code not in (signal.SIGTERM, signal.SIGINT):  # which may have gone to the whole group, to stop it
                launch.record(EngineLost(engine))
            return
