"""The root of the state: the engines of one program on one host."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from otel_llm_inference.journal import events
from otel_llm_inference.journal.records import Record, Unreadable
from otel_llm_inference.schema import attr, registry
from otel_llm_inference.state import balance
from otel_llm_inference.state.crashes import Crashes
from otel_llm_inference.state.engine import ENGINE_HANDLERS, Engine
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.instance import INSTANCE_HANDLERS, Instance
from otel_llm_inference.state.kv_cache.prefixes.peers import Peers
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.state.preparation import Preparation
from otel_llm_inference.state.server_loops import ServerLoops
from otel_llm_inference.state.slowdowns.diagnosis import Diagnosis
from otel_llm_inference.state.stalls import Stalls
from otel_llm_inference.state.steps.tracker import Steps
from otel_llm_inference.state.turnover import Turnover

_HOOK_STATES_BEST_FIRST = registry.ATTRIBUTES[attr.HOOK_STATE].values


class Launch:
    """The state of a launch. Give it records in order of time, each process's end, and a tick a few times a second."""

    def __init__(self, observer: Observer, stall_seconds: int = 0) -> None:
        self._observer = observer
        self.engines: dict[str, Engine] = {}
        self.hooks: dict[str, str] = {}  # the worst state that each has had in any process
        self.time = 0  # of the last tick
        self.unheard: set[int] = set()  # processes whose journals are out of use, so that their silence means nothing
        self.freezes = Freezes()
        self.turnover = Turnover()
        self.preparation = Preparation(observer)
        self.diagnosis = Diagnosis(self.freezes, observer)
        self.stalls = Stalls(stall_seconds, self.freezes, observer)
        self.server_loops = ServerLoops(stall_seconds, self.freezes, observer)
        self._crashes = Crashes(observer)
        self._peers = Peers()
        self._instances: dict[str, Instance] = {}
        self._steps: dict[str, Steps] = {}  # of every engine, since engines of one process slow each other

    def feed(self, records: Iterable[Record]) -> None:
        apply, after_events = self.apply, self._observer.after_events
        for record in records:
            time, pid = record.time, record.pid
            if record.missing:
                self._observer.events_missed(record)
                self._contain(self._gap, pid, time)
            for event in self.turnover.with_introductions(record.events):
                try:
                    apply(event, time, pid)
                    if type(event) in after_events:
                        after_events[type(event)](event, time, pid)
                except Exception as error:
                    self._observer.fold_failed(error)

    def apply(self, event: Any, time: int, pid: int) -> None:
        if time < self.freezes.last_end:
            self.freezes.heard(time)
        of_engine, of_instance, of_launch = _ROUTES.get(type(event), _NO_ROUTE)
        if of_engine:
            of_engine(self.engines[event.engine], event, time, pid)
        elif of_instance:
            engine = self.engines[event.engine]
            of_instance(self._instances[engine.instance], engine, event, time, pid)
        if of_launch:
            of_launch(self, event, time, pid)

    def served_by(self, key: str | None) -> Engine | None:
        """A server that cannot name its engine is taken to mean the newest."""
        return self.engines.get(key or "") or next(reversed(self.engines.values()), None)

    def tick(self, time: int) -> None:
        self._contain(balance.look, self.engines.values(), self.time, time)
        self.time = time
        self._contain(self.preparation.tick, time, self.freezes)
        for instance in self._instances.values():
            self._contain(instance.tick, time)
        self._contain(self.turnover.note_replacements, self.engines.values(), time)
        self._contain(self.diagnosis.tick, time)
        self._contain(self._look_for_stalls, time)
        self._contain(self._forget_ended, time)

    def process_ended(self, pid: int, time: int) -> None:
        self._contain(self._end_server, pid, time)
        preparing = {work.engine for work in self.preparation.open.values() if work.pid == pid}
        if not self._crashes.has_left_word(pid) and pid not in self.unheard:
            self._contain(self.preparation.process_killed, pid, time)
        self._contain(self._crashes.process_ended, self.engines.values(), pid, preparing, pid in self.unheard, time)
        for instance in self._instances.values():
            self._contain(instance.process_ended, pid, time)
        self.diagnosis.process_ended(pid)
        self._end_work(pid, time)

    def close(self, time: int) -> None:
        """No more records will come."""
        self._end_work(None, time)
        for instance in self._instances.values():
            self._contain(instance.close_requests, time)
        self._contain(self.diagnosis.conclude)
        self._contain(self.server_loops.conclude, time)

    def restart_counts(self) -> None:
        """All that has happened so far has been reported by someone else."""
        self.diagnosis.discard_pending()
        for engine in self.engines.values():
            engine.totals.restart()

    def _contain(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._observer.fold_failed(error)

    def _gap(self, pid: int, time: int) -> None:
        for instance in self._instances.values():
            instance.gap(pid, time)

    def _end_work(self, pid: int | None, time: int) -> None:
        """Close what a process has left open; with no pid, what any process has."""
        preparation = self.preparation
        for work in [each for each in reversed(preparation.open.values()) if pid in (None, each.pid)]:
            self._contain(preparation.abandon, work, time)
        self._contain(preparation.abandon_startups, pid, time)
        for engine in self.engines.values():
            if pid in (None, engine.scheduler.pid):
                self._contain(self._end_scheduler, engine, time)

    def _end_server(self, pid: int, time: int) -> None:
        if self.server_loops.process_ended(pid, time):
            for instance in self._instances.values():
                instance.requests.give_up_replies(pid, time)

    def _end_scheduler(self, engine: Engine, time: int) -> None:
        self._instances[engine.instance].scheduler_ended(engine, time)
        self._observer.scheduler_ended(engine)

    def _look_for_stalls(self, time: int) -> None:
        excused = set(self._engines_that_may_be_silent())
        for engine in self.engines.values():
            self._contain(self.stalls.check, engine, time, engine.key in excused)
        self.server_loops.tick(time, self.unheard.union(work.pid for work in self.preparation.open.values()))

    def _engines_that_may_be_silent(self) -> Iterator[str | None]:
        yield from (task.engine for task in self.preparation.tasks())
        for compile in self.preparation.compiles():
            if engine := self.engines.get(compile.engine or ""):
                # Data-parallel ranks may step together, so that all wait for the one that compiles.
                yield from (each.key for each in self._instances[engine.instance].engines)
        for key, engine in self.engines.items():
            if not self.unheard.isdisjoint((engine.scheduler.pid, *engine.scheduler.ranks.values())):
                yield key

    def _forget_ended(self, time: int) -> None:
        busy = {work.engine for work in self.preparation.open.values()}
        for key in self.turnover.to_forget(self._instances, busy, time):
            instance = self._instances[key]
            for engine in instance.engines:
                self._contain(self._end_scheduler, engine, time)
            self._contain(instance.close_requests, time)
            self._contain(self.diagnosis.conclude, key)
            self._crashes.forget(key)
            self.turnover.forget(key, self._instances.pop(key))
            for engine in instance.engines:
                del self.engines[engine.key], self._steps[engine.key]
                self.stalls.forget(engine)
                self.server_loops.forget(engine)
                self._contain(self._observer.engine_forgotten, engine)

    def _engine_seen(self, seen: events.EngineSeen, time: int, pid: int) -> None:
        if seen.engine in self.engines:
            self.engines[seen.engine].pids.add(pid)
            return
        if seen.instance not in self._instances:
            self._instances[seen.instance] = Instance(self.turnover.indexes.take(seen), self.freezes, self._observer)
        instance = self._instances[seen.instance]
        engine = Engine(
            seen,
            instance.identity,
            instance.requests,
            self._steps.values(),
            self._peers,
            self.diagnosis,
            self.freezes,
            self._observer,
        )
        self.turnover.introduce(engine, self.engines.values())
        engine.pids.add(pid)
        instance.engines.append(engine)
        self.engines[engine.key], self._steps[engine.key] = engine, engine.steps
        self._observer.engine_added(engine)

    def _hook_changed(self, event: events.HookChanged, time: int, pid: int) -> None:
        known = self.hooks.get(event.hook, event.state)
        self.hooks[event.hook] = max(known, event.state, key=_HOOK_STATES_BEST_FIRST.index)

    def _engine_described(self, event: events.EngineDescribed, time: int, pid: int) -> None:
        if event.topic == "server":  # the process that starts and stops the engines stands in for their front end
            self.engines[event.engine].front_end_pids.add(pid)

    def _startup_ended(self, event: events.StartupEnded, time: int, pid: int) -> None:
        if event.error is None and (engine := self.engines.get(event.engine or "")):
            engine.has_ended = False  # a program may start an engine again after it has died
        self.preparation.startup_ended(event, time)

    def _task_began(self, event: events.TaskBegan, time: int, pid: int) -> None:
        if event.rank is not None and (engine := self.engines.get(event.engine or "")):
            engine.scheduler.ranks[event.rank] = pid
        self.preparation.task_began(event, time, pid)

    def _compile_began(self, event: events.CompileBegan, time: int, pid: int) -> None:
        engine = self.engines.get(event.engine or "")
        self.preparation.compile_began(event, engine.steps if engine else None, time, pid)

    def _step_executed(self, event: events.StepExecuted, time: int, pid: int) -> None:
        if event.number == 1:
            self.preparation.engine_works(event.engine)

    def _engine_stopping(self, event: events.EngineStopping, time: int, pid: int) -> None:
        engine = self.engines[event.engine]
        self.server_loops.stopped(pid, time)
        is_front_end = pid in engine.front_end_pids and pid != engine.scheduler.pid  # it speaks for all its ranks
        for each in self._instances[engine.instance].engines if is_front_end else [engine]:
            self._crashes.engine_stopping(each, event, pid, time)

    def _engine_lost(self, event: events.EngineLost, time: int, pid: int) -> None:
        self.server_loops.stopped(pid, time)
        self._crashes.engine_lost(self.engines[event.engine].instance, time)

    def _process_ending(self, event: events.ProcessEnding, time: int, pid: int) -> None:
        self.server_loops.stopped(pid, time)
        self._crashes.process_ending(event, pid)

    def _server_worked(self, event: events.ServerWorked, time: int, pid: int) -> None:
        if engine := self.served_by(event.engine):
            engine.totals.server_nanoseconds[event.activity] += event.nanoseconds

    def _loop_lagged(self, event: events.LoopLagged, time: int, pid: int) -> None:
        pause = self.diagnosis.find_server_pause(event.lags, time, pid)
        if engine := self.served_by(event.engine):
            self.server_loops.lagged(engine, event, pause, time, pid)
            if pause:
                pause.first_step = engine.steps.number
                self.diagnosis.server_paused(engine.scheduler, pause, pid)

    def _loop_blocked(self, event: events.LoopBlocked, time: int, pid: int) -> None:
        if engine := self.served_by(event.engine):
            self.server_loops.seen_blocked(engine, event, time, pid)

    def _unreadable(self, event: Unreadable, time: int, pid: int) -> None:
        raise ValueError(event.cause)


# For events that concern several engines, or none. Each is called with the launch, the event, its time and process.
_HANDLERS: dict[type[events.Event], Callable[[Launch, Any, int, int], None]] = {
    events.EngineSeen: Launch._engine_seen,
    events.EngineDescribed: Launch._engine_described,
    events.HookChanged: Launch._hook_changed,
    events.StartupBegan: lambda launch, event, time, pid: launch.preparation.startup_began(event, time, pid),
    events.StartupEnded: Launch._startup_ended,
    events.StartupFailed: lambda launch, event, time, pid: launch.preparation.startup_failed(event, time, pid),
    events.StartupWaited: lambda launch, event, time, pid: launch.preparation.startup_waited(event, time, pid),
    events.TaskBegan: Launch._task_began,
    events.TaskEnded: lambda launch, event, *_: launch.preparation.task_ended(event),
    events.CompileBegan: Launch._compile_began,
    events.CompileEnded: lambda launch, event, time, _: launch.preparation.compile_ended(event, time),
    events.StepExecuted: Launch._step_executed,
    events.EngineStopping: Launch._engine_stopping,
    events.EngineLost: Launch._engine_lost,
    events.ProcessEnding: Launch._process_ending,
    events.ServerWorked: Launch._server_worked,
    events.LoopLagged: Launch._loop_lagged,
    events.LoopBlocked: Launch._loop_blocked,
    events.LoopStopped: lambda launch, event, time, pid: launch.server_loops.stopped(pid, time, event.thread),
    events.ServerReplied: lambda launch, event, time, pid: launch.server_loops.replied(event, time, pid),
    events.RequestReceived: lambda launch, event, _, pid: launch.diagnosis.request_received(event, pid),
    events.StackSampled: lambda launch, event, time, pid: launch.diagnosis.threads.stack_sampled(event, time, pid),
    events.GilHeld: lambda launch, event, time, pid: launch.diagnosis.threads.gil_held(event, time, pid),
    Unreadable: Launch._unreadable,
}
_ROUTES = {
    kind: (ENGINE_HANDLERS.get(kind), INSTANCE_HANDLERS.get(kind), _HANDLERS.get(kind))
    for kind in (*ENGINE_HANDLERS, *INSTANCE_HANDLERS, *_HANDLERS)
}
_NO_ROUTE = None, None, None
