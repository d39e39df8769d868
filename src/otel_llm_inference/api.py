"""For engines that have no adapter. With instrumentation off, every call here does nothing.

Nothing here raises: the first mistake in each argument is logged, and later calls go on working.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import MappingProxyType
from typing import Any, Literal

from otel_llm_inference import launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.worker import warmup as phases
from otel_llm_inference.engines import api_arguments as arguments
from otel_llm_inference.engines.api_arguments import Mistake, in_one_context, warn_once
from otel_llm_inference.engines.custom import CustomEngine
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.schema import attr, registry, span

_NONE: Mapping[str, int] = MappingProxyType({})
_UNLOCKED = nullcontext()


def _forgiving(name: str, work: Callable[[], object]) -> bool:
    """Whether the work was done. No failure stops a call, since the next caller's input may be good."""
    status = guard(f"api.{name}")
    status.applied()
    try:
        return work() is None
    except Mistake as mistake:
        warn_once(name, mistake)
    except Exception as error:
        status.failures_in_a_row = 0
        status.failed(error)
    return False


@contextmanager
def _watching(name: str, reader: Callable[[Call], Around], lock: AbstractContextManager[Any]) -> Iterator[None]:
    if not launch.is_on():
        yield
        return
    call = Call(None, (), {}, {})
    rest = reader(call)
    with lock:
        is_watched = _forgiving(name, lambda: next(rest, call))
    try:
        yield
    except BaseException as error:
        call.error = error
        raise
    finally:
        if is_watched:
            with lock:
                _forgiving(name, lambda: next(rest, None))
        call.error = None


def _warm_up(call: Call, engine: CustomEngine | None) -> Around:
    is_first = engine is None and startup.stage == "unknown"
    if is_first:
        startup.begin(has_only_dummy_inputs=False)
    with in_one_context("warmup"), startup.task(span.WARMUP, engine.key if engine else None, None) as task:
        yield
        task.error = call.error
    if is_first:
        startup.end(None, call.error)
    elif engine is not None:
        engine.ready(call.error)


def warmup() -> AbstractContextManager[None]:
    """Mark a plain torch program's warm-up. Compiles inside are `warmup`, and later ones are `serving`."""
    return _watching("warmup", lambda call: _warm_up(call, None), _UNLOCKED)


def warmup_phase(
    phase: Literal["profile", "prefill", "decode", "capture", "sampler"],
    *,
    batch_size: int | None = None,
    tokens: int | None = None,
) -> AbstractContextManager[None]:
    """Mark one part of the warm-up that the caller is inside."""

    def reader(call: Call) -> Around:
        name = str.__str__(phase) if issubclass(type(phase), str) else ""
        if name not in (allowed := registry.ATTRIBUTES[attr.PHASE].values):
            raise Mistake("phase", f"the phase {arguments.shown(phase)} is not one of {', '.join(allowed)}")
        if place.here().task is None:
            raise Mistake("place", "it belongs inside warmup() or Engine.warmup()")
        size = arguments.optional_count("warmup_phase", "batch_size", batch_size)
        with in_one_context("warmup_phase"):
            yield from phases.around(call, name, size, arguments.optional_count("warmup_phase", "tokens", tokens))

    return _watching("warmup_phase", reader, _UNLOCKED)


class Engine:
    """One scheduler and its KV cache. Any thread may call it, but its steps must not overlap.

    Its start-up lasts until its first warm-up ends, or until its first request. A copy of it, or the one
    in a child process, is a new engine, with the same KV cache size and no requests.
    """

    def __init__(self, name: str, *, model: str, version: str = "") -> None:
        self._identity = name, model, version
        self._cache: tuple[int, int, int, int] | None = None
        self._pid = 0
        self._adapter: CustomEngine | None = None
        self._lock = threading.RLock()
        self._record("engine", CustomEngine.start)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pid": 0, "_adapter": None, "_lock": None}

    def warmup(self) -> AbstractContextManager[None]:
        """Compiles inside are `warmup`, and requests added inside are not reported. It may be entered again."""

        def reader(call: Call) -> Around:
            yield from _warm_up(call, self._open())

        return _watching("warmup", reader, _UNLOCKED)

    def set_kv_cache(self, *, blocks: int, block_size: int, block_bytes: int, host_blocks: int = 0) -> None:
        """Declare the pools. `block_size` is in tokens; `host_blocks` is the room for swapped blocks."""
        given = blocks, block_size, block_bytes, host_blocks
        self._record("set_kv_cache", lambda engine: engine.set_kv_cache(arguments.pools(*given)))
        with suppress(Mistake):  # a copy, or instrumentation that is turned on later, gets the last good one
            self._cache = arguments.pools(*given)

    def add_request(
        self, request_id: str, *, prompt_tokens: int, max_tokens: int | None = None, tenant: str | None = None
    ) -> None:
        """A request has arrived. Its trace joins the span that is active now. `tenant` says who sent it."""
        self._record("add_request", CustomEngine.add_request, request_id, prompt_tokens, max_tokens, tenant)

    def set_blocks(self, request_id: str, *, device: Iterable[int] = (), host: Iterable[int] = ()) -> None:
        """The numbers of all the blocks that the request holds now. Call it when they change."""
        self._record("set_blocks", CustomEngine.set_blocks, request_id, device, host)
        if launch.is_on():
            launch.flush_soon(self._flush)

    def preempt_request(self, request_id: str, *, swap: bool = False) -> None:
        """The request leaves the batch and its device blocks. After a swap, give its host blocks."""
        self._record("preempt_request", CustomEngine.preempt_request, request_id, swap)

    def finish_request(self, request_id: str, *, reason: str = "stop") -> None:
        """The request ends and its blocks are free. The reason `error` marks its span as failed."""
        self._record("finish_request", CustomEngine.finish_request, request_id, reason)

    def step(
        self, *, prefill: Mapping[str, int] = _NONE, decode: Collection[str] = (), cached: Mapping[str, int] = _NONE
    ) -> AbstractContextManager[None]:
        """Wrap one forward pass.

        `prefill` gives the prompt tokens that each request computes in it, and `cached` those that a request
        joining the batch found in a prefix cache. Each request in `decode` gets one token, as does each
        whose prefill ends here. A request that is finished inside the block ends with it.
        """

        def reader(call: Call) -> Around:
            yield from self._open().step(call, prefill, decode, cached)

        return _watching("step", reader, self._own_lock())

    def _flush(self) -> None:
        self._record("set_blocks", CustomEngine.flush)

    def _own_lock(self) -> AbstractContextManager[Any]:
        if self._pid != os.getpid():
            self._adapter, self._lock, self._pid = None, threading.RLock(), os.getpid()
        return self._lock

    def _open(self) -> CustomEngine:
        with self._own_lock():
            if self._adapter is None:
                self._adapter = CustomEngine(*self._identity)
                if self._cache is not None:
                    self._adapter.set_kv_cache(arguments.Pools(*self._cache))
            return self._adapter

    def _record(self, name: str, action: Callable[..., None], *given: object) -> None:
        if launch.is_on():
            with self._own_lock():
                _forgiving(name, lambda: action(self._open(), *given))
