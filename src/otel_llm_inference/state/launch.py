"""The root of the state: the engines of one program on one host."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Unreadable
from otel_llm_inference.schema import attr, registry
from otel_llm_inference.state.engine import HANDLERS, Engine
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.indexes import Identity, Indexes
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.requests.open_requests import OpenRequests

# Engines that run side by side end together with their program, and each keeps its last values.
OUTLIVED_NS = 3_000_000_000
MAX_ENDED_INSTANCES = 8
MAX_FORGOTTEN_KEYS = 1024
_HOOK_STATES_BEST_FIRST = registry.ATTRIBUTES[attr.HOOK_STATE].values


@dataclass
class _Instance:
    """The engines that share an index: data-parallel ranks, or lanes."""

    identity: Identity
    requests: OpenRequests
    engines: list[Engine] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        return all(each.has_ended or not each.pids for each in self.engines)


class Launch:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.engines: dict[str, Engine] = {}
        self.hooks: dict[str, str] = {}  # the worst state that each has had in any process
        self.time = 0  # of the last tick
        self.indexes = Indexes()
        self.freezes = Freezes()
        self._instances: dict[str, _Instance] = {}
        self._over_since: dict[str, int] = {}  # by instance, oldest first
        self._end_times: dict[str, int] = {}
        self._forgotten: dict[str, tuple[events.EngineSeen, bool]] = {}  # and whether each had ended

    def apply(self, event: events.Event, time: int, pid: int) -> None:
        if time < self.freezes.last_end:
            self.freezes.heard(time)
        if handler := HANDLERS.get(type(event)):
            handler(self.engines[event.engine], event, time, pid)  # type: ignore[attr-defined]
            return
        match event:
            case events.EngineSeen():
                (self.engines.get(event.engine) or self._add(event)).pids.add(pid)
            case events.HookChanged():
                known = self.hooks.get(event.hook, event.state)
                self.hooks[event.hook] = max(known, event.state, key=_HOOK_STATES_BEST_FIRST.index)
            case events.TaskBegan(engine=str(key), rank=int(rank)) if key in self.engines:
                self.engines[key].ranks[rank] = pid
            case events.ServerWorked() if engine := self.served_by(event.engine):
                engine.totals.server_nanoseconds[event.activity] += event.nanoseconds
            case Unreadable():
                raise ValueError(event.cause)

    def with_introductions(self, recorded: Iterable[events.Event]) -> Iterable[events.Event]:
        """The events to apply, in which a forgotten engine that is heard from again is first introduced again."""
        return self._reintroduce(recorded) if self._forgotten else recorded

    def _reintroduce(self, recorded: Iterable[events.Event]) -> Iterator[events.Event]:
        for event in recorded:
            if forgotten := self._forgotten.get(getattr(event, "engine", "")):
                seen, had_ended = forgotten
                if had_ended and isinstance(event, events.LastingEvent) and type(event) is not events.StartupEnded:
                    continue  # a fork repeats all that its parent has described
                yield seen
            yield event

    def served_by(self, key: str | None) -> Engine | None:
        """A server that cannot name its engine is taken to mean the newest."""
        return self.engines.get(key or "") or next(reversed(self.engines.values()), None)

    def process_ended(self, pid: int, time: int) -> None:
        self._stop_awaiting_server(pid, time, has_ended=True)
        for engine in self.engines.values():
            engine.pids.discard(pid)
            engine.front_end_pids.discard(pid)

    def gap(self, pid: int, time: int) -> None:
        self._stop_awaiting_server(pid, time, has_ended=False)
        for engine in self.engines.values():
            if engine.scheduler_pid in (None, pid):
                engine.recovery.gap(time)

    def tick(self, time: int) -> None:
        self.time = time
        current = [engine for engine in self.engines.values() if not engine.is_replaced]
        held_up = {engine.instance for engine in current if engine.is_held_up(time)}
        for key, instance in self._instances.items():
            instance.requests.tick(time, key in held_up)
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

    def forget_ended(self, time: int, busy: Container[str | None] = ()) -> list[Engine]:
        """Forget all but the last few instances to end, and return their engines. Those in `busy` are kept."""
        for key, instance in self._instances.items():
            if instance.is_over:
                self._over_since.setdefault(key, time)
            else:
                self._over_since.pop(key, None)
        forgotten = []
        for key, since in list(self._over_since.items())[:-MAX_ENDED_INSTANCES]:
            engines = self._instances[key].engines
            # A process that is still alive may have the last events of a request, or of a crash, to record.
            is_quiet = time - since >= OUTLIVED_NS or not any(each.pids for each in engines)
            if is_quiet and not any(each.key in busy for each in engines):
                self._forget(key, time)
                forgotten += engines
        return forgotten

    def close_requests(self, time: int) -> None:
        for instance in self._instances.values():
            instance.requests.close_all(time)

    def _stop_awaiting_server(self, pid: int, time: int, has_ended: bool) -> None:
        for instance in self._instances.values():
            instance.requests.stop_awaiting(pid, time, has_ended)

    def _forget(self, key: str, time: int) -> None:
        instance = self._instances.pop(key)
        del self._over_since[key]
        for engine in instance.engines:
            engine.scheduler_ended(time)
        instance.requests.close_all(time)
        for engine in instance.engines:
            del self.engines[engine.key]
            self._end_times.pop(engine.key, None)
            self._forgotten[engine.key] = engine.seen, engine.has_ended
            if len(self._forgotten) > MAX_FORGOTTEN_KEYS:
                del self._forgotten[next(iter(self._forgotten))]
        self.indexes.vacate(instance.identity)

    def _add(self, seen: events.EngineSeen) -> Engine:
        for earlier in self.engines.values():
            earlier.is_replaced |= earlier.has_ended and earlier.instance != seen.instance
        if seen.instance not in self._instances:
            requests = OpenRequests(self._observer, self.freezes)
            self._instances[seen.instance] = _Instance(self.indexes.take(seen), requests)
        instance = self._instances[seen.instance]
        engine = Engine(seen, instance.identity, instance.requests, self._observer, self.engines.values(), self.freezes)
        _, engine.has_ended = self._forgotten.pop(seen.engine, (seen, False))
        instance.engines.append(engine)
        self.engines[seen.engine] = engine
        return engine
