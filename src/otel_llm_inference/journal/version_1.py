"""Reads the payloads of journal version 1, which stored crash records have. Its tables are frozen."""

import json
from typing import Any

from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import Event
from otel_llm_inference.journal.records import Record, Unreadable

# A version 1 name -> today's event, and how many fields the two have in common.
_UNCHANGED: dict[str, tuple[type[Event], int]] = {
    "BlockSized": (events.BlockSized, 2),
    "BlocksMoved": (events.BlocksMoved, 3),
    "BucketWarmed": (events.BucketWarmed, 5),
    "BucketsDeclared": (events.BucketsDeclared, 3),
    "CacheBytesChanged": (events.CacheBytesChanged, 3),
    "CompileBegan": (events.CompileBegan, 10),
    "CompileEnded": (events.CompileEnded, 5),
    "DumpWorked": (events.DumpWorked, 3),
    "EngineDescribed": (events.EngineDescribed, 3),
    "EngineSeen": (events.EngineSeen, 6),
    "EngineStopping": (events.EngineStopping, 2),
    "HookChanged": (events.HookChanged, 2),
    "PoolChanged": (events.PoolChanged, 6),
    "ProcessEnding": (events.ProcessEnding, 1),
    "QueuesChanged": (events.QueuesChanged, 5),
    "RequestAdmitted": (events.RequestAdmitted, 5),
    "RequestAnswered": (events.RequestAnswered, 7),
    "RequestFinished": (events.RequestFinished, 5),
    "RequestMeasured": (events.RequestMeasured, 7),
    "RequestPreempted": (events.RequestPreempted, 8),
    "RequestQueued": (events.RequestQueued, 6),
    "RequestReceived": (events.RequestReceived, 6),
    "StartupBegan": (events.StartupBegan, 3),
    "StartupEnded": (events.StartupEnded, 4),
    "StepExecuted": (events.StepExecuted, 8),
    "TaskBegan": (events.TaskBegan, 7),
    "TaskEnded": (events.TaskEnded, 4),
}


class _Scheduler:
    """Version 1 gave both a step's batch and who got tokens as changes, and no request left a batch by ending."""

    def __init__(self) -> None:
        self.batch: set[str] = set()
        self.batches: dict[int, set[str]] = {}  # of the steps in flight
        self.receivers: set[str] = set()


class Decoder:
    """For one journal's payloads, in their order."""

    def __init__(self) -> None:
        self._schedulers: dict[str, _Scheduler] = {}

    def __call__(self, unframed: bytes) -> list[Record]:
        records = []
        for time, sequence, payload, pid in json.loads(unframed):
            entries = payload if isinstance(payload[0], list) else [payload]
            records.append(Record(time, sequence, [self._convert(*entry) for entry in entries], pid))
        return records

    def _convert(self, name: str, *fields: Any) -> Event:
        if name in _UNCHANGED:
            kind, count = _UNCHANGED[name]
            return kind(*fields[:count])
        engine = fields[0]
        scheduler = self._schedulers.setdefault(engine, _Scheduler())
        match name, fields[1:]:
            case "HoldingsChanged", [counts]:
                return events.BlocksChanged(engine, counts=counts)
            case "StepScheduled", [number, size, joined, left, prefill, decode]:
                scheduler.batches[number] = scheduler.batch = scheduler.batch.difference(left).union(joined)
                return events.StepScheduled(engine, number, size, sorted(scheduler.batch), left, prefill, decode)
            case "StepCompleted", [number, joined, left, tokens, *_]:
                scheduler.receivers = scheduler.receivers.difference(left).union(joined)
                without_output = scheduler.batches.pop(number, set()) - scheduler.receivers
                return events.StepCompleted(engine, number, tokens, sorted(without_output))
            case "RosterRestated", [batch, receivers, rows, _]:
                scheduler.batch, scheduler.receivers = set(batch), set(receivers)
                started = {id: (prompt, outputs) for id, (prompt, outputs, _, _) in rows.items()}
                counts = {id: (device, 0, host) for id, (_, _, device, host) in rows.items()}
                return events.Snapshot(engine, batch, started, events.BlocksChanged(engine, counts=counts))
            case "Resynchronised", [live]:
                self._schedulers[engine] = _Scheduler()
                return events.Snapshot(engine, (), live=live)
        return Unreadable(f"version 1 has no event {name!r} with these fields")
