"""The start-up trace: its root, and the tasks under it."""

from collections.abc import Mapping, Sequence
from typing import cast

from otel_llm_inference import text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.log import logger, printable
from otel_llm_inference.patching import call_stack
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.schema import attr, metric, span, waits
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.preparation import WARMUP_TASKS, Startup, Task
from otel_llm_inference.state.startup_failures import Failure


class StartupSignals:
    """The spans of start-ups and their tasks, and the time of warm-up."""

    def __init__(self, engines: Mapping[str, Engine], spans: Spans, metrics: Metrics) -> None:
        self._engines, self._spans, self._metrics = engines, spans, metrics
        self.silent_ranks = SilentRanks(engines)

    def task_ended(self, task: Task, event: events.TaskEnded) -> None:
        began, engine = task.began, self._engines.get(task.engine or "")
        attributes = {**descriptions.of_process(engine, task.pid, began.rank), **event.attributes}
        ids = SpanIds(began.trace_id, began.span_id)
        self._spans.send(began.name, ids, began.parent_id, began.start, event.end, attributes, event.error)
        if engine is not None and began.name in WARMUP_TASKS:
            phase = [(attr.PHASE, str(attributes[attr.PHASE]))] if attr.PHASE in attributes else []
            seconds = (event.end - began.start - task.time_in_phases) / 1e9
            self._metrics.record(metric.WARMUP_DURATION, engine.labelled(*phase), seconds, ids)

    def ended(self, startup: Startup, end: int, error: Sequence[str] | None) -> None:
        began, engine = startup.began, self._engines.get(startup.engine or "")
        attributes = {**engine.attributes, attr.ENGINE_VERSION: engine.seen.version} if engine else {}
        attributes |= self.silent_ranks.describe(engine) if engine else {}
        if engine and (settings := engine.scheduler.descriptions.get("settings")):
            attributes[attr.ENGINE_SETTINGS] = [text.encodable(f"{name}={value}") for name, value in settings.items()]
        attributes |= waits.as_attributes(startup.waits)
        if error and (first := startup.failures.first()):
            attributes |= _of_failure(first, *startup.failures.who(first.pid))
            if first.pid != startup.pid and not self._spans.is_muted:  # its traceback is far up in the log
                logger.error("%s", printable(f"start-up failed first in process {first.pid}: {': '.join(error)}"))
        ids = SpanIds(began.trace_id, began.span_id)
        self._spans.send(span.STARTUP, ids, None, began.start, end, attributes, error)


def _of_failure(failure: Failure, role: str | None, rank: int | None) -> dict[str, AttributeValue]:
    known, frames = descriptions.of_process(None, failure.pid, rank), failure.event.frames
    if role:
        known[attr.ROLE] = role
    if caused_by := failure.event.caused_by:
        known[attr.STARTUP_CAUSED_BY] = text.encodable(caused_by)
    if frames:
        callers = (each for each in reversed(frames) if not call_stack.is_standard(each[0]))
        known[attr.FILE], known[attr.LINE], known[attr.FUNCTION] = next(callers, frames[-1])
        known[attr.STACKTRACE] = call_stack.as_traceback([call_stack.Frame(*each) for each in frames])
    return known


def _data_parallel_rank(engine: Engine) -> AttributeValue:
    return engine.attributes.get(attr.DATA_PARALLEL_RANK, 0)


class SilentRanks:
    """The ranks on this host that have not reported, and those that only another host can answer for."""

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines = engines
        self._answers: dict[str, dict[str, list[str]]] = {}  # by instance

    def take(self, event: events.EngineDescribed, is_repeated: bool) -> None:
        """The event is written once its ranks have started, so each that reports has been heard by now."""
        if event.topic not in ("ranks", "engines"):
            return
        engine, places = self._engines[event.engine], cast(Mapping[str, Sequence[int]], event.values)
        if event.topic == "ranks":
            within = _data_parallel_rank(engine)
            name, heard = (
                f"rank {{}} of data-parallel rank {within}" if within else "rank {}",
                [*engine.scheduler.ranks],
            )
        else:
            siblings = (each for each in self._engines.values() if each.instance == engine.instance)
            name = "data-parallel rank {}"
            heard = [cast(int, _data_parallel_rank(each)) for each in siblings if each.scheduler.pid is not None]
        silent = [name.format(rank) for rank in places["here"] if rank not in heard]
        elsewhere = [name.format(rank) for rank in places["elsewhere"] if rank not in heard]
        for key, names in (attr.SILENT_RANKS, silent), (attr.REMOTE_RANKS, elsewhere):
            if names:
                self._answers.setdefault(engine.instance, {}).setdefault(key, []).extend(names)
        if silent and not is_repeated:
            logger.warning(
                "No telemetry from %s, on this host. A process that Ray starts needs this package installed, "
                "`otel_llm_inference` in VLLM_PLUGINS if that is set, and the engine's user and journal folder.",
                ", ".join(silent),
            )

    def forget(self, instance: str) -> None:
        self._answers.pop(instance, None)

    def describe(self, engine: Engine) -> dict[str, AttributeValue]:
        return {key: list(dict.fromkeys(names)) for key, names in self._answers.pop(engine.instance, {}).items()}
