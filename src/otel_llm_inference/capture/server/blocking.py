"""A blocking call of an engine inside a program's own web server, and the clients that it keeps waiting."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from otel_llm_inference import launch
from otel_llm_inference.capture.server.connections import Connections
from otel_llm_inference.journal.events import ClientsLeftWaiting
from otel_llm_inference.patching import call_stack

# A process is a web server while one of its threads runs in one of these packages. Engines import several of them.
_SERVERS = frozenset(
    {"aiohttp", "cheroot", "daphne", "granian", "gunicorn", "hypercorn", "sanic", "tornado", "uvicorn", "waitress"}
)
# Offline programs serve their metrics with this one, so it counts only if the call itself comes from it.
_PLAIN_SERVER = "socketserver"
_ENGINES = frozenset({"vllm", "sglang", "transformers"})
RECHECK_NS = 1_000_000_000


class _Process:
    """What is known of this process as a server."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.calls: set[object] = set()  # that have not returned
        self.connections = Connections()
        self.is_server, self.checked = False, -RECHECK_NS


_process = _Process()


def watch(engine_of_lone_prompt: Callable[[], str | None]) -> Iterator[None]:
    """Goes round a blocking call. The function is asked afterwards, and names the engine if it served one prompt."""
    began = time.monotonic_ns()
    _process.calls.add(token := object())
    yield
    _process.calls.discard(token)
    # If calls run side by side, the clients that have no answer yet are being served.
    if _process.calls or not (engine := engine_of_lone_prompt()) or not _process.lock.acquire(blocking=False):
        return
    try:
        if _is_in_web_server(now := time.monotonic_ns()):
            _record_waiting(engine, now - began)
    finally:
        _process.lock.release()


def _record_waiting(engine: str, nanoseconds: int) -> None:
    unanswered, backlog = _process.connections.look()
    others = sorted(unanswered)[:-1]  # the oldest is taken for the call's own client
    if clients := len(others) + backlog:
        # The kernel does not say since when a backlog has waited. On average that is at least half of the call.
        waited = sum(min(each, nanoseconds) for each in others) + backlog * nanoseconds // 2
        caller = call_stack.as_chain(call_stack.capture(outside=_ENGINES)[-1:])
        launch.record(ClientsLeftWaiting(engine, clients, waited, nanoseconds, caller))


def _is_in_web_server(now: int) -> bool:
    if not _process.is_server and now - _process.checked >= RECHECK_NS:
        _process.checked = now
        running = {package for frame in sys._current_frames().values() for package in _packages(frame)}
        _process.is_server = not _SERVERS.isdisjoint(running)
    if not _process.is_server:
        # A program often warms its engine up just before it serves, so the call's own stack is always looked at.
        _process.is_server = any(each in _SERVERS or each == _PLAIN_SERVER for each in _packages(sys._getframe()))
    return _process.is_server


def _packages(frame: FrameType | None) -> Iterator[str]:
    while frame is not None:
        yield str(frame.f_globals.get("__name__")).partition(".")[0]
        frame = frame.f_back
