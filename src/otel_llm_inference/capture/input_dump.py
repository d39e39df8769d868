"""An engine's side of the input dump. Records are copied into a queue; another process encodes and writes them."""

import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_llm_inference import ids, launch
from otel_llm_inference.capture import dump_channel
from otel_llm_inference.dump import format
from otel_llm_inference.dump.format import Record
from otel_llm_inference.log import logger
from otel_llm_inference.patching import errors
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.redaction import redacted_name

RESTATE_SECONDS = 1.0
_SCALARS = frozenset((bool, int, float, str))


def is_on() -> bool:
    return bool(launch.settings.dump_dir)


def if_on(hooks: list[Hook]) -> list[Hook]:
    """With the dump off its hooks are not applied, so they cost nothing."""
    return hooks if is_on() else []


@cache
def _warn(subject: str) -> None:
    logger.warning("The input dump does not cover %s, so nothing is written for it.", subject)


def does_not_cover(subject: str) -> None:
    if is_on():
        _warn(subject)


def callers_trace(headers: Mapping[str, str] | None) -> str | None:
    context = TraceContextTextMapPropagator().extract(headers or {})
    caller = trace.get_current_span(context).get_span_context()
    return f"{caller.trace_id:032x}" if caller.is_valid else None


def own_trace(instance: str, request: str) -> str:
    return f"{ids.trace_of_request(instance, request):032x}"


def plain(value: Any) -> Any:
    """A copy that JSON can hold. A tensor is given by shape and dtype, and any other object by its type."""
    if value is None or type(value) in _SCALARS:
        return value
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(map(plain, value))
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        if not value.shape and not hasattr(value, "is_cuda"):  # one of NumPy's numbers
            return value.item()
        return {"shape": list(map(int, value.shape)), "dtype": str(value.dtype).removeprefix("torch.")}
    for kind in int, float, str:
        if isinstance(value, kind):
            return plain(getattr(value, "value", kind(value)))
    return {"object": type(value).__name__}


def fields(holder: Any, names: Iterable[str]) -> dict[str, Any]:
    return {
        name: value if type(value) in _SCALARS else plain(value)
        for name in names
        if (value := getattr(holder, name, None)) is not None
    }


class InputDump:
    """A hook works inside `with dump:`, which times it and turns an error of ours into a marked gap."""

    __slots__ = (
        "__weakref__",
        "_cause",
        "_channel",
        "_entered",
        "_header",
        "_next_restatement",
        "id",
        "lost",
        "sender",
        "to_restate",
    )

    def __init__(
        self, engine: str, version: str, model: str, rank: int, source: str, settings: Record, unrecorded: Sequence[str]
    ) -> None:
        self.id = os.urandom(6).hex()
        self._header = {
            "type": "header",
            "format": format.NAME,
            "version": format.VERSION,
            "dump": self.id,
            "engine": engine,
            "engine_version": version,
            "model": os.path.realpath(model) if os.path.isdir(model) else redacted_name(model),
            "pid": os.getpid(),
            "rank": rank,
            "source": source,
            "settings": settings,
            "unrecorded": list(unrecorded),
        }
        self._channel = dump_channel.channel()
        self.sender, self.to_restate = self._channel.sender, self._channel.to_restate
        self.lost = 0 if self._channel.send(self.id, [self._header]) else 1
        self._cause = "queue full"
        self._next_restatement = 0.0
        self._entered = 0
        weakref.finalize(self, self._channel.ended_dumps.append, self.id)

    def __enter__(self) -> None:
        self._entered = time.perf_counter_ns()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.lost, self._cause = self.lost + 1, "hook failed"
        self._channel.spent(self._entered, time.perf_counter_ns())

    @property
    def is_broken(self) -> bool:
        return bool(self.lost) or self.id in self.to_restate

    def restate_after_loss(self, live_requests: Callable[[], Iterable[Record]]) -> None:
        """Call this before a step is scheduled. After a loss, it marks the gap and restates the live requests."""
        if self.is_broken and self._channel.has_caught_up and time.monotonic() >= self._next_restatement:
            self._next_restatement = time.monotonic() + RESTATE_SECONDS
            gap = {"type": "gap", "records": self.lost, "cause": self._cause if self.lost else "write failed"}
            restated = [{"type": "request", "restated": True, **request} for request in live_requests()]
            if self._channel.send(self.id, [self._header, gap, *restated]):
                self.lost, self._cause = 0, "queue full"
                self.to_restate.discard(self.id)

    def write(self, kind: str, **values: Any) -> None:
        """The values are copied before this returns. They must be of the types that JSON has, or tuples."""
        self._send({"type": kind, "time": time.time(), **values})

    def copy(self, kind: str, *values: Any) -> None:
        """Like `write`, but `dump/columns.py` makes the record, in the writer's process."""
        self._send((kind, time.time_ns(), *values))

    def _send(self, message: object) -> None:
        if self.lost or not self._channel.send(self.id, [message]):
            self.lost += 1
            self._channel.queue_full += 1

    def failed(self, step: int, error: BaseException) -> None:
        self.write("failure", step=step, error=type(error).__name__, message=errors.whole_message(error))
