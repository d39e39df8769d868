"""The root of the state: the engines of one program on one host."""

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Unreadable
from otel_llm_inference.schema import attr, registry
from otel_llm_inference.state.engine import HANDLERS, Engine
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.requests import OpenRequests

# Engines that run side by side end together with their program, and each keeps its last values.
OUTLIVED_NS = 3_000_000_000
_HOOK_STATES_BEST_FIRST = registry.ATTRIBUTES[attr.HOOK_STATE].values


class Launch:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.engines: dict[str, Engine] = {}
        self.hooks: dict[str, str] = {}  # the worst state that each has had in any process
        self.time = 0  # of the last tick
        self._open_requests: dict[str, OpenRequests] = {}  # by instance
        self._end_times: dict[str, int] = {}

    def apply(self, event: events.Event, time: int, pid: int) -> None:
        if handler := HANDLERS.get(type(event)):
            handler(self.engines[event.engine], event, time, pid)  # type: ignore[attr-defined]
            return
        match event:
            case events.EngineSeen() if event.engine not in self.engines:
                self._add(event)
            case events.HookChanged():
                known = self.hooks.get(event.hook, event.state)
                self.hooks[event.hook] = max(known, event.state, key=_HOOK_STATES_BEST_FIRST.index)
            case events.TaskBegan(engine=str(key), rank=int(rank)) if key in self.engines:
                self.engines[key].ranks[rank] = pid
            case events.ServerWorked() if engine := self.served_by(event.engine):
                engine.totals.server_nanoseconds[event.activity] += event.nanoseconds
            case Unreadable():
                raise ValueError(event.cause)

    def served_by(self, key: str | None) -> Engine | None:
        """A server that cannot name its engine is taken to mean the newest."""
        return self.engines.get(key or "") or next(reversed(self.engines.values()), None)

    def stop_awaiting_server(self, pid: int, time: int, has_ended: bool) -> None:
        for requests in self._open_requests.values():
            requests.stop_awaiting(pid, time, has_ended)

    def gap(self, pid: int, time: int) -> None:
        self.stop_awaiting_server(pid, time, has_ended=False)
        for engine in self.engines.values():
            if engine.scheduler_pid in (None, pid):
                engine.recovery.gap(time)

    def tick(self, time: int) -> None:
        self.time = time
        current = [engine for engine in self.engines.values() if not engine.is_replaced]
        held_up = {engine.instance for engine in current if engine.is_held_up(time)}
        for instance, requests in self._open_requests.items():
            requests.tick(time, instance in held_up)
        for at, engine in enumerate(current):
            engine.cache.tick(time)
            if not engine.has_ended:
                engine.loop.tick(time)
                engine.accounts.tick(time)
            engine.steps.stop_waiting_for_ranks(time)
            engine.slowdowns.tick()
            # `llm = LLM(...)` starts the new engine before it lets go of the old one.
            if engine.has_ended and time - self._end_times.setdefault(engine.key, time) >= OUTLIVED_NS:
                later = current[at + 1 :]
                engine.is_replaced = any(each.instance != engine.instance and not each.has_ended for each in later)

    def close_requests(self, time: int) -> None:
        for requests in self._open_requests.values():
            requests.close_all(time)

    def _add(self, seen: events.EngineSeen) -> None:
        for earlier in self.engines.values():
            earlier.is_replaced |= earlier.has_ended and earlier.instance != seen.instance
        requests = self._open_requests.setdefault(seen.instance, OpenRequests(self._observer))
        index = list(self._open_requests).index(seen.instance)
        self.engines[seen.engine] = Engine(seen, index, requests, self._observer, self.engines.values())
