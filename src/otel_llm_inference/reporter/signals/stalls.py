"""Notices that an engine makes no progress, and says so while it lasts."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference import ids, text
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.log import logger
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading
from otel_llm_inference.reporter.otel.spans import Spans
from otel_llm_inference.reporter.probes.forensics import Forensics, log_line
from otel_llm_inference.reporter.signals import descriptions
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.state.attribution.admission import KV_BLOCKS
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.steps.step import Step

MAX_RECORDS = 3  # so that an engine that keeps stalling does not push others' records out
STACK_CHARACTERS = 12_000
_HELD_FOR = {"kv_transfer": "its KV cache to arrive", "grammar": "its grammar to compile"}


class _Stall(NamedTuple):
    ids: SpanIds
    since: int
    step: Step | None
    attributes: dict[str, AttributeValue]


class Stalls:
    def __init__(
        self, engine: Engine, seconds: int, spans: Spans, metrics: Metrics, forensics: Forensics | None
    ) -> None:
        self._engine = engine
        self._limit = seconds * 10**9
        self._spans = spans
        self._metrics = metrics
        self._forensics = forensics
        self._stall: _Stall | None = None
        self._suppressed_until = self._now = 0
        self._records: list[Path] = []
        for kind in "step", "starved":
            metrics.add(metric.STALLS, self._engine.labelled((attr.STALL_KIND, kind)), 0)
        metrics.add(metric.STALL_AGE, self._engine.labels, 0.0)

    def tick(self, time: int, is_preparing: bool) -> None:
        """`is_preparing`: the engine is compiling or warming up, which is reported as that."""
        self._now, steps = time, self._engine.steps
        step, has_work = self._engine.running_step(), self._engine.has_queued_work
        if has_work and steps.failed and self._engine.ranks_in(steps.failed):
            step = steps.failed  # one rank raised, and the others wait for it in a collective
        if stall := self._stall:
            moved = steps.last_progress > stall.since and not (stall.step and stall.step.is_plain)
            is_over = not has_work
            if stall.step:
                is_over = stall.step is not step and stall.step.number not in steps.in_flight
            if self._engine.has_ended and (steps.failed or not moved):
                self._stall = None
            elif moved or is_over:
                self._recover(stall, time)
        elif is_preparing or self._engine.has_ended or not (step or has_work):
            self._suppressed_until = time
        else:
            # A plain module's calls run side by side, so another's progress says nothing of this one.
            progress = 0 if step and step.is_plain else steps.last_progress
            since = max(self._suppressed_until, progress, step.time if step else self._engine.has_had_work_since)
            if 0 < self._limit < self._engine.freezes.elapsed(since, time):
                self._raise(since, time, step)

    def _raise(self, since: int, time: int, step: Step | None) -> None:
        kind = "step" if step else "starved"
        known, what = self._describe_step(step) if step else self._describe_queue()
        cause = f"{what}, for {self._seconds(since, time):.0f} s"
        attributes = self._engine.attributes | known
        attributes[attr.STALL_KIND] = kind
        self._stall = _Stall(ids.new_trace(), since, step, attributes.copy())
        self._metrics.add(metric.STALLS, self._engine.labelled((attr.STALL_KIND, kind)))
        kept = None
        if self._forensics is not None:
            stacks = self._forensics.stacks(self._processes(step))
            attributes[attr.STACKTRACE] = stacks[:STACK_CHARACTERS]
            if len(self._records) == MAX_RECORDS:  # the newest stall is the one that may never end
                shutil.rmtree(self._records.pop(0), ignore_errors=True)
            if kept := self._forensics.keep("stall", cause, stacks):
                self._records.append(kept)
                attributes[attr.BLACKBOX_PATH] = str(kept)
        attributes[attr.STALL_RECOVERED] = False
        links = [ids.of_step(self._engine.key, step.number)] if step else []
        self._spans.send(span.STALL, self._stall.ids, None, since, time, attributes, ("stalled", cause), links)
        logger.warning("%s", log_line("stall", cause, kept))

    def _recover(self, stall: _Stall, time: int) -> None:
        self._stall, self._suppressed_until = None, time
        attributes = {**stall.attributes, attr.STALL_RECOVERED: True}
        self._spans.send(span.STALL, ids.child_of(stall.ids), stall.ids.span_id, stall.since, time, attributes)
        logger.warning("the stall is over, after %.0f s", self._seconds(stall.since, time))

    def _seconds(self, since: int, time: int) -> float:
        return self._engine.freezes.elapsed(since, time) / 1e9

    def _describe_step(self, step: Step) -> tuple[dict[str, AttributeValue], str]:
        step.incident = "stall"
        known, missing = descriptions.of_incident(self._engine, step), self._engine.ranks_in(step)
        what = f"step {step.number} with {descriptions.batch_in_words(step)} has not ended"
        what += f" since a rank raised {step.error[0]}" if step.error else ""
        return known, f"{what} (ranks not returned: {', '.join(map(str, missing))})" if missing else what

    def _describe_queue(self) -> tuple[dict[str, AttributeValue], str]:
        engine, admission = self._engine, self._engine.admission
        known = descriptions.of_requests(engine, list(engine.requests))
        what = f"the scheduler has run nothing while requests wait ({len(engine.requests)})"
        # Those that wait for a transfer hold blocks meanwhile, so they are the cause even if others lack blocks.
        head = next(admission.heads(), None)
        held = {reason: id for id, reason in reversed(list(admission.held.items())) if id in engine.requests}
        if reason := next((each for each in _HELD_FOR if each in held and (each == "kv_transfer" or not head)), None):
            name = text.name(held[reason])
            known |= {attr.REQUEST_ID: name, attr.WAITING_FOR: reason}
            return known, f"{what}; {name} waits for {_HELD_FOR[reason]}"
        if (head := head or next(iter(engine.requests.values()), None)) and (blocks := admission.blocks_for(head)):
            name, (needed, free) = text.name(head.id), blocks
            known |= {attr.REQUEST_ID: name, attr.BLOCKS_NEEDED: needed, attr.BLOCKS_FREE: free}
            if needed > free:
                known[attr.WAITING_FOR] = KV_BLOCKS
                what += f"; the oldest, {name}, needs {needed} blocks and {free} are free"
                if retained := engine.cache.held_by_finished:
                    known[attr.BLOCKS_RETAINED] = retained
                    what += f", while finished requests hold {retained}"
        return known, what

    def _processes(self, step: Step | None) -> dict[int, str]:
        roles: dict[int, list[str]] = {}
        for rank in self._engine.ranks_in(step) if step else ():
            roles.setdefault(self._engine.ranks[rank], []).append(f"rank {rank}")
        if self._engine.scheduler_pid is not None:
            roles.setdefault(self._engine.scheduler_pid, []).append("scheduler")
        for rank, pid in self._engine.ranks.items() if step else ():
            roles.setdefault(pid, [f"rank {rank}, returned"])
        return {pid: ", ".join(names) for pid, names in roles.items()}

    def readings(self) -> Iterator[Reading]:
        if self._stall:
            yield metric.STALL_AGE, self._engine.labels, self._seconds(self._stall.since, self._now)
