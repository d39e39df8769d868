"""Stalls and crashes: their spans, metrics, log lines and black-box records."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from otel_llm_inference import ids, text
from otel_llm_inference.blackbox import location
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.log import logger, printable
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.probes.forensics import Forensics
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.state.attribution.admission import KV_BLOCKS
from otel_llm_inference.state.crashes import Crash
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.server_loops import ServerStall, blocked_in_words
from otel_llm_inference.state.stalls import Stall
from otel_llm_inference.state.steps.step import Step

MAX_STALL_RECORDS = 3  # so that an engine that keeps stalling does not push others' records out
STACK_CHARACTERS = 12_000
_HELD_FOR = {"kv_transfer": "its KV cache to arrive", "grammar": "its grammar to compile"}
_Description = tuple[dict[str, AttributeValue], str]  # attributes, and the same in words


class Incidents:
    """The signals of a launch's stalls and crashes."""

    def __init__(self, launch: Launch, spans: Spans, metrics: Metrics, forensics: Forensics | None) -> None:
        self._launch, self._spans, self._metrics, self._forensics = launch, spans, metrics, forensics
        self._stall_spans: dict[str, tuple[SpanIds, dict[str, AttributeValue]]] = {}  # the last of each engine
        self._server_stall_spans: dict[ServerStall, tuple[SpanIds, dict[str, AttributeValue]]] = {}
        self._stall_records: defaultdict[str, list[Path]] = defaultdict(list)
        metrics.observe(self._readings)

    def start_at_zero(self, engine: Engine) -> None:
        for kind in ("step", "starved") if self._launch.stalls.are_sought else ():  # a zero would vouch for the engine
            self._metrics.add(metric.STALLS, engine.labelled((attr.STALL_KIND, kind)), 0)
        self._metrics.add(metric.STALL_AGE, engine.labels, 0.0)
        self._metrics.add(metric.CRASHES, engine.labels, 0)

    def forget(self, engine: Engine) -> None:
        self._stall_spans.pop(engine.key, None)
        self._stall_records.pop(engine.key, None)

    def crashed(self, engine: Engine, crash: Crash, time: int) -> None:
        attributes = engine.attributes | (descriptions.of_incident(engine, crash.step) if crash.step else {})
        attributes[attr.PID] = crash.pid
        if crash.device_fault:
            attributes[attr.DEVICE_FAULT] = crash.device_fault
        if len(crash.suspects) > 1:
            attributes[attr.SUSPECT_STEPS] = [each.number for each in crash.suspects]
            attributes[attr.SUSPECT_BATCHES] = [descriptions.batch_as_text(engine, each) for each in crash.suspects]
        if message := text.encodable(crash.message):
            attributes[attr.CRASH_MESSAGE] = message
        if crash.unusual:
            attributes[attr.CRASH_UNUSUAL] = crash.unusual
        if crash.members and crash.members[0].untried:
            attributes[attr.UNTRIED_OPTIONS] = crash.members[0].untried
        details = [*crash.unusual, *[f"{crash.error_type}: {message}"] * bool(message)]
        if kept := self._forensics.keep("crash", crash.in_words, details=details) if self._forensics else None:
            attributes[attr.BLACKBOX_PATH] = str(kept)
        error, links = (crash.error_type, crash.in_words), _links(engine, *crash.suspects)
        self._spans.send(span.CRASH, ids.new_trace(), None, time, time, attributes, error, links)
        self._metrics.add(metric.CRASHES, engine.labels)
        logger.error("%s", _log_line("crash", crash.in_words, kept))

    def stall_began(self, engine: Engine, stall: Stall, time: int) -> None:
        known, what = _describe_step(engine, stall.step) if stall.step else _describe_queue(engine)
        known[attr.STALL_KIND] = "step" if stall.step else "starved"
        self._stall_spans[engine.key] = self._announce(engine, stall, known, what, _processes(engine, stall.step), time)

    def server_stall_began(self, stall: ServerStall, time: int) -> None:
        known, what = _describe_server(stall)
        self._server_stall_spans[stall] = self._announce(
            stall.engine, stall, known, what, {stall.pid: "API server"}, time
        )

    def _announce(
        self,
        engine: Engine,
        stall: Stall | ServerStall,
        known: dict[str, AttributeValue],
        what: str,
        processes: dict[int, str],
        time: int,
    ) -> tuple[SpanIds, dict[str, AttributeValue]]:
        """Return the span's ids, and the attributes for the span of its end."""
        own, cause = ids.new_trace(), f"{what}, for {self._seconds(stall, time):.0f} s"
        attributes, sampled = engine.attributes | known, str(known.pop(attr.STACKTRACE, ""))
        self._metrics.add(metric.STALLS, engine.labelled((attr.STALL_KIND, str(known[attr.STALL_KIND]))))
        kept = None
        if self._forensics is not None:
            stacks = self._forensics.stacks(processes)
            if sampled and "\n Thread " not in stacks:  # the process has ended
                stacks = sampled
            attributes[attr.STACKTRACE] = stacks[:STACK_CHARACTERS]
            records = self._stall_records[engine.key]
            if len(records) == MAX_STALL_RECORDS:  # the newest stall is the one that may never end
                shutil.rmtree(records.pop(0), ignore_errors=True)
            if kept := self._forensics.keep("stall", cause, stacks):
                records.append(kept)
                attributes[attr.BLACKBOX_PATH] = str(kept)
        attributes[attr.STALL_RECOVERED] = False
        links = _links(engine, stall.step) if isinstance(stall, Stall) else []
        self._spans.send(span.STALL, own, None, stall.since, time, attributes, ("stalled", cause), links)
        logger.warning("%s", _log_line("stall", cause, kept))
        return own, engine.attributes | known

    def stall_ended(self, engine: Engine, stall: Stall, time: int) -> None:
        self._recovered(stall, *self._stall_spans.pop(engine.key), time)

    def server_stall_ended(self, stall: ServerStall, time: int, has_recovered: bool) -> None:
        first, attributes = self._server_stall_spans.pop(stall)
        if has_recovered:
            self._recovered(stall, first, attributes | descriptions.id_list(list(stall.requests)), time)

    def _recovered(
        self, stall: Stall | ServerStall, first: SpanIds, attributes: dict[str, AttributeValue], time: int
    ) -> None:
        attributes[attr.STALL_RECOVERED] = True
        self._spans.send(span.STALL, ids.child_of(first), first.span_id, stall.since, time, attributes)
        logger.warning("the stall is over, after %.0f s", self._seconds(stall, time))

    def _seconds(self, stall: Stall | ServerStall, time: int) -> float:
        return self._launch.freezes.elapsed(stall.since, time) / 1e9

    def _readings(self) -> Iterator[Reading]:
        launch, ages = self._launch, dict[str, float]()
        stalls: list[tuple[str, Stall | ServerStall]] = [*launch.stalls.current.items()]
        stalls += [(each.engine.key, each) for each in launch.server_loops.stalls]
        for key, stall in stalls:
            ages[key] = max(ages.get(key, 0), self._seconds(stall, launch.time))
        for key, age in ages.items():
            yield metric.STALL_AGE, launch.engines[key].labels, age


def _links(engine: Engine, *steps: Step | None) -> list[SpanIds]:
    return [ids.of_step(engine.key, step.number) for step in steps if step]


def _log_line(kind: str, cause: str, kept: Path | None) -> str:
    return printable(f"{kind}: {cause}." + (f" See: {location.command_to_read(kept)}" if kept else ""))


def _describe_step(engine: Engine, step: Step) -> _Description:
    what = f"step {step.number} with {step.batch_in_words} has not ended"
    what += f" since a rank raised {step.error[0]}" if step.error else ""
    if missing := engine.steps.ranks_in(step):
        what += f" (ranks not returned: {', '.join(map(str, missing))})"
    return descriptions.of_incident(engine, step), what


def _describe_server(stall: ServerStall) -> _Description:
    known = descriptions.id_list(list(stall.requests))
    known[attr.STALL_KIND], known[attr.PID] = "server", stall.pid
    if blocked := stall.blocked:
        known |= descriptions.of_frames(blocked.frames) | ({attr.WAITING_FOR: "log"} if blocked.waits_for_log else {})
    return known, f"the event loop of the API server (process {stall.pid}) is {blocked_in_words(blocked)}"


def _describe_queue(engine: Engine) -> _Description:
    admission, requests = engine.admission, engine.scheduler.requests
    known = descriptions.of_requests(engine, list(requests))
    what = f"the scheduler has run nothing while requests wait ({len(requests)})"
    # Those that wait for a transfer hold blocks meanwhile, so they are the cause even if others lack blocks.
    head = next(admission.heads(), None)
    held = {reason: id for id, reason in reversed(list(admission.held.items())) if id in requests}
    if reason := next((each for each in _HELD_FOR if each in held and (each == "kv_transfer" or not head)), None):
        name = text.name(held[reason])
        known |= {attr.REQUEST_ID: name, attr.WAITING_FOR: reason}
        return known, f"{what}; {name} waits for {_HELD_FOR[reason]}"
    if (head := head or next(iter(requests.values()), None)) and (blocks := admission.blocks_for(head)):
        name, (needed, free) = text.name(head.id), blocks
        known |= {attr.REQUEST_ID: name, attr.BLOCKS_NEEDED: needed, attr.BLOCKS_FREE: free}
        if needed > free:
            known[attr.WAITING_FOR] = KV_BLOCKS
            what += f"; the oldest, {name}, needs {needed} blocks and {free} are free"
            if retained := engine.cache.held_by_finished:
                known[attr.BLOCKS_RETAINED] = retained
                what += f", while finished requests hold {retained}"
    return known, what


def _processes(engine: Engine, step: Step | None) -> dict[int, str]:
    """The processes whose stacks matter, the likeliest culprits first, each with its roles."""
    scheduler, roles = engine.scheduler, dict[int, list[str]]()
    for rank in engine.steps.ranks_in(step) if step else ():
        roles.setdefault(scheduler.ranks[rank], []).append(f"rank {rank}")
    if scheduler.pid is not None:
        roles.setdefault(scheduler.pid, []).append("scheduler")
    for rank, pid in scheduler.ranks.items() if step else ():
        roles.setdefault(pid, [f"rank {rank}, returned"])
    return {pid: ", ".join(names) for pid, names in roles.items()}
