"""What a record's journals say of each engine's last steps."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from otel_llm_inference.journal import events
from otel_llm_inference.journal.tail import Tail
from otel_llm_inference.roster import Roster, Row

MOST_AHEAD = 16


@dataclass
class Step:
    scheduled: events.StepScheduled
    time: int  # on the wall clock
    rows: dict[str, Row]
    preempted: list[str]
    returned: dict[int, int] = field(default_factory=dict)  # rank -> nanoseconds
    error: str | None = None
    is_complete: bool = False


class History:
    def __init__(self, seen: events.EngineSeen, first_wanted: int) -> None:
        self.seen = seen
        self.topics: dict[str, events.Attributes] = {}
        self.pools: dict[str, events.PoolChanged] = {}
        self.queues: events.QueuesChanged | None = None
        self.ranks: set[int] = set()
        self.steps: dict[int, Step] = {}
        self.open_work: dict[int, str] = {}
        self.roster = Roster()
        self.was_stopped = False
        self._first_wanted = first_wanted
        self._preempted: list[str] = []
        self._newest: Step | None = None

    @property
    def was_at_work(self) -> bool:
        last = next(reversed(self.steps.values()), None)
        in_step = last is not None and not (last.is_complete or last.returned)
        return not self.was_stopped and (in_step or bool(self.open_work) or bool(self.queues and self.queues.has_work))

    def feed(self, fact: events.Event, time: int) -> None:
        self.roster.feed(fact)
        match fact:
            case events.StepScheduled():
                preempted, self._preempted, self._newest = self._preempted, [], None
                if fact.number >= self._first_wanted:
                    known = sorted(self.roster.batch) if len(self.roster.batch) == fact.size else []
                    rows = {id: self.roster.row(id) for id in known}
                    self._newest = self.steps[fact.number] = Step(fact, time, rows, preempted)
            case events.HoldingsChanged() if self._newest is not None:  # those gained for a step can follow it
                rows = self._newest.rows
                rows |= {id: self.roster.row(id) for id in rows.keys() & fact.blocks.keys() if fact.blocks[id][0]}
            case events.StepExecuted():
                self.ranks.add(fact.rank)
                if step := self.steps.get(fact.number):
                    step.returned[fact.rank] = fact.end - fact.start
                    step.error = fact.error[0] if fact.error else step.error
                    step.is_complete |= step.scheduled.prefill_tokens is None
            case events.StepCompleted():
                self._newest = None
                if step := self.steps.get(fact.number):
                    step.is_complete = True
            case events.RequestPreempted():
                self._preempted.append(fact.request)
            case events.PoolChanged():
                self.pools[fact.tier] = fact
            case events.QueuesChanged():
                self.queues = fact
            case events.EngineDescribed():
                self.topics[fact.topic] = fact.values
            case events.EngineStopping():
                self.was_stopped = fact.error_type is None
            case events.TaskBegan():
                self.open_work[fact.span_id] = fact.name
            case events.CompileBegan():
                self.open_work[fact.span_id] = f"a {fact.kind} compile"


def of_engines(journals: Iterable[Tail], steps: int) -> list[History]:
    told = sorted(
        ((record.time, journal.epoch, record.fact) for journal in journals for record in journal.records),
        key=lambda entry: entry[0],
    )
    last: Counter[str] = Counter()
    completed: dict[str, int] = {}
    for *_, fact in told:
        if isinstance(fact, events.StepScheduled):
            last[fact.engine] = fact.number
            if fact.prefill_tokens is not None:  # a plain module's calls are never said to be complete
                completed.setdefault(fact.engine, fact.number - 1)
        elif isinstance(fact, events.StepCompleted):
            completed[fact.engine] = fact.number
    seen = {fact.engine: fact for *_, fact in told if isinstance(fact, events.EngineSeen)}
    # The fatal step need not be the last: a scheduler can run ahead of its workers.
    wanted = {key: max(steps, min(MOST_AHEAD, last[key] - completed.get(key, last[key]))) for key in seen}
    engines = {key: History(fact, last[key] - wanted[key] + 1) for key, fact in seen.items()}
    for time, epoch, fact in told:
        if isinstance(fact, events.TaskEnded | events.CompileEnded):
            for each in engines.values():
                each.open_work.pop(fact.span_id, None)
        elif history := engines.get(getattr(fact, "engine", "")):
            history.feed(fact, epoch + time)
    return list(engines.values())
