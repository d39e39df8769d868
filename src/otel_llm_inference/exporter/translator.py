"""Facts in, spans and metrics out. It needs no journal, so a list of facts is enough to test it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from otel_llm_inference.exporter.compiles import Compiles
from otel_llm_inference.exporter.crashes import KILLED, Crashes
from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.forensics import Forensics
from otel_llm_inference.exporter.input_dump import DumpCosts
from otel_llm_inference.exporter.metrics import Metrics, Reading
from otel_llm_inference.exporter.requests import Requests
from otel_llm_inference.exporter.serving import Serving
from otel_llm_inference.exporter.spans import Spans
from otel_llm_inference.exporter.stalls import Stalls
from otel_llm_inference.exporter.startups import Startups
from otel_llm_inference.exporter.succession import Succession
from otel_llm_inference.journal import events
from otel_llm_inference.log import logger
from otel_llm_inference.schema import attr, metric, registry
from otel_llm_inference.settings import Settings

_HOOK_STATES_BEST_FIRST = registry.ATTRIBUTES[attr.HOOK_STATE].values


class Translator:
    def __init__(self, settings: Settings, spans: Spans, metrics: Metrics, forensics: Forensics | None = None) -> None:
        self.forensics = forensics
        self._settings = settings
        self._spans = spans
        self._metrics = metrics
        self._engines: dict[str, Engine] = {}
        self._serving: dict[str, Serving] = {}
        self._requests: dict[str, Requests] = {}  # by instance
        self._hooks: dict[str, str] = {}
        self._stalls: dict[str, Stalls] = {}
        self._crashes = Crashes(spans, metrics, forensics)
        self._endings: dict[int, str | None] = {}
        self._succession = Succession()
        self._has_warned = False
        self._startups = Startups(spans, metrics, self._engines)
        self._compiles = Compiles(spans, metrics, self._serving, self._startups)
        self._handlers: dict[type, Callable[[Any, int, int], None]] = {
            events.HookChanged: self._hook_changed,
            events.EngineSeen: self._engine_seen,
            events.EngineStopping: self._engine_stopping,
            events.ProcessEnding: self._process_ending,
            events.DumpWorked: DumpCosts(metrics).worked,
            events.StartupBegan: self._startups.began,
            events.StartupEnded: self._startups.ended,
            events.TaskBegan: self._startups.task_began,
            events.TaskEnded: self._startups.task_ended,
            events.CompileBegan: self._compiles.began,
            events.CompileEnded: self._compiles.ended,
        }
        metrics.observe(self._observe_hooks)

    def feed(self, fact: events.Event, time: int, pid: int) -> None:
        self._contain(self._handlers.get(type(fact), self._serve), fact, time, pid)

    def tick(self, time: int) -> None:
        self._contain(self._tick, time)

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Facts fed in this block only rebuild the state: an earlier reporter has sent them."""
        with self._metrics.lock:
            self._spans.is_muted = True
            yield
            self._spans.is_muted = False
            self._metrics.restart()
            self._metrics.dropped("reporter_replaced")

    def overrun(self, pid: int, lost: int) -> None:
        self._metrics.dropped("overrun", lost)
        for serving in self._serving.values():
            if serving.engine.scheduler_pid in (None, pid):
                self._contain(serving.overrun)

    def process_ended(self, pid: int | None, time: int) -> None:
        if pid is not None:
            self._contain(self._look_for_crash, pid, time)
        self._contain(self._compiles.process_ended, pid, time)
        self._contain(self._startups.process_ended, pid, time)
        for serving in self._serving.values():
            if pid in (None, serving.engine.scheduler_pid):
                self._contain(serving.scheduler_ended, time)

    def close(self, time: int) -> None:
        self.process_ended(None, time)
        for requests in self._requests.values():
            self._contain(requests.close, time)

    def _contain(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            with self._metrics.lock:
                work(*arguments)
        except Exception:
            self._metrics.dropped("error")
            if not self._has_warned:
                self._has_warned = True
                logger.exception("The reporter failed on a fact. It goes on, and counts any more as dropped.")

    def _serve(self, fact: Any, time: int, pid: int) -> None:
        if type(fact) is events.StepExecuted and fact.number == 1:
            self._startups.engine_works(fact.engine)
        elif type(fact) is events.EngineDescribed:
            self._startups.silent_ranks.take(fact, is_repeated=self._spans.is_muted)
        self._serving[fact.engine].feed(fact, time, pid)

    def _tick(self, time: int) -> None:
        self._compiles.tick(time)
        self._succession.tick(time)
        held_up = {serving.engine.instance for serving in self._serving.values() if serving.is_held_up(time)}
        for instance, requests in self._requests.items():
            requests.tick(time, instance in held_up)
        warming = {key for key, _ in self._startups.at_work()}
        # Data-parallel ranks may step together, so that all wait for the one that compiles.
        compiling = {self._engines[key].instance for key, _ in self._compiles.at_work() if key in self._engines}
        for key, serving in self._serving.items():
            serving.cache.tick(time)
            serving.steps.stop_waiting_for_ranks(time)
            self._stalls[key].tick(time, key in warming or serving.engine.instance in compiling)

    def _process_ending(self, fact: events.ProcessEnding, time: int, pid: int) -> None:
        self._endings[pid] = self._endings.get(pid) or fact.error_type

    def _engine_stopping(self, fact: events.EngineStopping, time: int, pid: int) -> None:
        engine = self._engines[fact.engine]
        is_for_all = pid in engine.front_end_pids and pid != engine.scheduler_pid  # its data-parallel engines too
        for serving in self._serving.values():
            if serving.engine is engine or (is_for_all and serving.engine.instance == engine.instance):
                self._crashes.engine_stopping(serving, fact.error_type, pid, time)

    def _look_for_crash(self, pid: int, time: int) -> None:
        ending, preparing = self._endings.pop(pid, KILLED), self._startups.at_work() | self._compiles.at_work()
        for key, serving in self._serving.items():
            self._crashes.process_ended(serving, pid, ending, (key, pid) in preparing, time)

    def _engine_seen(self, fact: events.EngineSeen, time: int, pid: int) -> None:
        if fact.engine in self._engines:
            return
        if fact.instance not in self._requests:
            self._requests[fact.instance] = Requests(self._spans, self._metrics, bool(self._settings.dump_dir))
        engine = self._engines[fact.engine] = Engine(fact, list(self._requests).index(fact.instance))
        self._succession.started(engine)
        requests = self._requests[fact.instance]
        serving = self._serving[fact.engine] = Serving(engine, requests, self._settings, self._spans, self._metrics)
        seconds = self._settings.stall_seconds
        self._stalls[fact.engine] = Stalls(serving, seconds, self._spans, self._metrics, self.forensics)
        self._metrics.add(metric.CRASHES, engine.labels, 0)
        self._compiles.start_at_zero(engine)

    def _hook_changed(self, fact: events.HookChanged, time: int, pid: int) -> None:
        known = self._hooks.get(fact.hook, fact.state)
        self._hooks[fact.hook] = max(known, fact.state, key=_HOOK_STATES_BEST_FIRST.index)

    def _observe_hooks(self) -> Iterator[Reading]:
        for hook, state in self._hooks.items():
            yield metric.HOOK_STATUS, ((attr.HOOK_NAME, hook), (attr.HOOK_STATE, state)), 1
