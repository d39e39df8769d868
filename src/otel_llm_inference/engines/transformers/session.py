"""What we keep for one continuous-batching manager. It holds nothing of the engine's, so the cache can be freed."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.place import Place
from otel_llm_inference.engines.transformers import callers, lanes
from otel_llm_inference.engines.transformers.callers import Caller
from otel_llm_inference.engines.transformers.lanes import Lane
from otel_llm_inference.journal.events import RequestAnswered


class Session:
    """What we keep for one continuous-batching manager."""

    def __init__(self, model: Any, config: Any) -> None:
        self.rank = 0
        self.ranks = 1
        self.is_driver = True
        self.is_starting = True
        self._model = weakref.proxy(model)
        # Managers follow one another as the same engine only if their blocks and tiers are alike.
        self._kind = config.page_size, str(model.dtype), config.cpu_offload_space != 0
        self._lane: Lane | None = None
        self._lock = threading.RLock()
        self._callers: dict[str, Caller] = {}
        self._held_back: dict[str, Caller] = {}

    @property
    def lane(self) -> Lane:
        if (lane := self._lane) is not None:
            return lane
        with self._lock:
            if self._lane is None:
                self._lane = lanes.borrow(self._model, self._kind, as_one_engine=False)
            return self._lane

    @contextmanager
    def at_work(self) -> Iterator[None]:
        ours, here = running.set(self), place.current.set(Place(self.lane.key, self.rank))
        try:
            yield
        finally:
            place.current.reset(here)
            running.reset(ours)

    def ready(self, error: BaseException | None) -> None:
        if self.is_starting:
            self.is_starting = False
            startup.end(self.lane.key, error)

    def rest(self) -> None:
        with self._lock:
            lane, self._lane = self._lane, None
        if lane is not None:
            lane.hand_back()

    def submitted(self, request: str) -> None:
        """On the caller's thread."""
        if self.lane.key == lanes.served_key:
            return
        if request in self._callers:  # a caller can have a result, and use its id again, before we report the end
            self._held_back[request] = callers.current()
        else:
            self._announce(request, callers.current())

    def taken(self, request: str) -> None:
        """On the engine's thread, as are the rest. A further sequence of a request has that request's caller."""
        parent, forked, _ = request.rpartition("__child#")
        if caller := self._held_back.pop(request, None) or (self._callers.get(parent) if forked else None):
            self._announce(request, caller)

    def answered(self, request: str, reason: str, tokens: int | None, error_type: str | None) -> None:
        launch.record(RequestAnswered(self.lane.key, request, reason, tokens, error_type))

    def caller_of(self, request: str) -> Caller | None:
        return self._callers.get(request)

    def forget(self, request: str) -> None:
        self._callers.pop(request, None)

    def _announce(self, request: str, caller: Caller) -> None:
        self._callers[request] = caller
        launch.record(caller.asks_for(self.lane.key, request))


# Set while a manager warms up or runs its loop: the parts that it builds have no reference to it.
running: ContextVar[Session | None] = ContextVar("otel_llm_inference.transformers.session", default=None)
