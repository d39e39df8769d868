"""Distinguishes a crash from a shutdown, and reports the crash."""

from otel_llm_inference import ids
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.probes.forensics import Forensics, log_line
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.reporter.signals.steps import StepExport
from otel_llm_inference.schema import attr, metric, span

KILLED = "killed"
_ASKED_TO_STOP = (None, "SystemExit", "KeyboardInterrupt", "CancelledError")


class Crashes:
    def __init__(self, spans: Spans, metrics: Metrics, forensics: Forensics | None) -> None:
        self._spans = spans
        self._metrics = metrics
        self._forensics = forensics
        # By instance. From outside such a death is like a SIGTERM, so it is a crash only if the rest then fails.
        self._killed_while_idle: dict[str, tuple[StepExport, int]] = {}
        self._lost: set[str] = set()
        self._crashed: set[str] = set()

    def engine_lost(self, instance: str, time: int) -> None:
        self._lost.add(instance)
        if instance in self._killed_while_idle and instance not in self._crashed:
            self._report(*self._killed_while_idle[instance], KILLED, time)

    def engine_stopping(self, export: StepExport, error_type: str | None, pid: int, time: int) -> None:
        """After an orderly stop, whatever happens to the engine's processes is no crash."""
        failure = export.engine.steps.last_failure or error_type
        if failure not in _ASKED_TO_STOP and export.engine.instance in self._killed_while_idle:
            self.engine_lost(export.engine.instance, time)
        if failure not in _ASKED_TO_STOP and not export.engine.has_ended:
            self._report(export, pid, str(failure), time)
        export.engine.has_ended = True

    def process_ended(self, export: StepExport, pid: int, ending: str | None, is_preparing: bool, time: int) -> None:
        """`ending` is the exception with which it left, none for a plain exit, or KILLED if it said nothing."""
        engine, steps = export.engine, export.engine.steps
        runs_engine = pid == engine.scheduler_pid or pid in engine.ranks.values()
        if engine.has_ended or not (runs_engine or is_preparing or pid in engine.front_end_pids):
            return
        failure = steps.last_failure if runs_engine and steps.last_failure not in _ASKED_TO_STOP else None
        has_work = is_preparing or engine.has_work() or engine.open_requests.are_awaiting(pid)
        if ending not in _ASKED_TO_STOP and (has_work or failure):
            self._report(export, pid, failure or str(ending), time)
        elif failure and has_work:  # it caught the error, and left
            self._report(export, pid, failure, time)
        elif ending == KILLED and runs_engine:
            self._killed_while_idle.setdefault(engine.instance, (export, pid))
            if engine.instance in self._lost:
                self.engine_lost(engine.instance, time)
        engine.has_ended |= pid == engine.scheduler_pid

    def forget(self, instance: str) -> None:
        self._killed_while_idle.pop(instance, None)
        self._lost.discard(instance)
        self._crashed.discard(instance)

    def _report(self, export: StepExport, pid: int, error_type: str, time: int) -> None:
        engine, steps = export.engine, export.engine.steps
        engine.has_ended = True
        self._crashed.add(engine.instance)
        if self._spans.is_muted:
            return
        step = steps.failed or engine.running_step()
        attributes = engine.attributes | (descriptions.of_incident(engine, step) if step else {})
        who = str(pid)
        if error_type == KILLED and engine.killed_child is not None:
            pid, name = engine.killed_child
            who = f"{pid} ({name})"
        attributes[attr.PID] = pid
        how = "was killed, aborted or hit a segmentation fault" if error_type == KILLED else f"failed with {error_type}"
        cause = f"process {who} {how}"
        links = []
        if step is not None:
            cause += f" in step {step.number}, with {descriptions.batch_in_words(step)}"
            links.append(ids.of_step(engine.key, step.number))
        cause += "".join(f"; {each.in_words}" for each in engine.cache.miscounts.values())
        export.crashed(step, (error_type, cause), time)
        if kept := self._forensics.keep("crash", cause) if self._forensics else None:
            attributes[attr.BLACKBOX_PATH] = str(kept)
        self._spans.send(span.CRASH, ids.new_trace(), None, time, time, attributes, (error_type, cause), links)
        self._metrics.add(metric.CRASHES, engine.labels)
        logger.error("%s", log_line("crash", cause, kept))
