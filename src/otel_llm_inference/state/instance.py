"""A front end with its engines. It joins the two views of each request, and closes it when both have ended."""

from collections.abc import Callable, Iterable
from typing import Any

from otel_llm_inference.journal import events
from otel_llm_inference.state.engine import Engine, EngineObserver
from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.indexes import Identity
from otel_llm_inference.state.requests.open_requests import OpenRequests
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.steps.passes import Passes


class InstanceObserver(EngineObserver):
    """The notices of an instance and its engines."""

    def request_closed(self, engine: Engine, request: Request, end: int) -> None:
        """A request closes a second time if its scheduler hears of it only after the first."""


class Instance:
    """The engines that share a front end and an index: data-parallel ranks, or batches that run side by side."""

    def __init__(self, identity: Identity, freezes: Freezes, observer: InstanceObserver) -> None:
        self.identity = identity
        self.requests = OpenRequests(freezes)
        self.engines: list[Engine] = []
        self._passes = Passes()
        self._observer = observer

    @property
    def is_over(self) -> bool:
        return all(each.has_ended or not each.pids for each in self.engines)

    def tick(self, time: int) -> None:
        current = [engine for engine in self.engines if not engine.is_replaced]
        for request in self.requests.overdue(time, any(engine.is_held_up(time) for engine in current)):
            self._close(request, time)
        for engine in current:
            engine.tick(time)

    def gap(self, pid: int, time: int) -> None:
        """Some of this process's events are missing."""
        self._stop_awaiting_server(pid, time, has_ended=False)
        for engine in self.engines:
            if engine.scheduler.pid in (None, pid):
                engine.gap(time)
                for request in self.requests.by_id.values():
                    request.incomplete = True

    def process_ended(self, pid: int, time: int) -> None:
        self._stop_awaiting_server(pid, time, has_ended=True)
        for engine in self.engines:
            engine.pids.discard(pid)
            engine.front_end_pids.discard(pid)

    def scheduler_ended(self, engine: Engine, time: int) -> None:
        engine.scheduler_ended(time)
        for request in [each for each in self.requests.by_id.values() if each.engine == engine.key]:
            self._end(request, time)

    def close_requests(self, time: int) -> None:
        for request in list(self.requests.by_id.values()):
            self._close(request, time)

    def _engine_of(self, request: Request) -> Engine:
        engines = self.engines
        return engines[0] if len(engines) == 1 else next(each for each in engines if each.key == request.engine)

    def _stop_awaiting_server(self, pid: int, time: int, has_ended: bool) -> None:
        for request in self.requests.stop_awaiting(pid, has_ended):
            self._end(request, time)

    def _open(self, request: Request, time: int) -> Request:
        if (oldest := self.requests.surplus()) is not None:
            oldest.incomplete = True
            self._engine_of(oldest).forget(oldest.id, 0, time)
            self._close(oldest, time)
        self.requests.by_id[request.id] = request
        return request

    def _end(self, request: Request, time: int) -> None:
        """The front end or the scheduler has done with this request."""
        if self.requests.by_id.get(request.id) is not request:
            return
        request.end = request.end or time
        if request.is_whole:
            self._close(request, time)
        else:
            self.requests.await_other_side(request)

    def _close(self, request: Request, time: int) -> None:
        engine, end = self._engine_of(request), request.end or time
        self.requests.remove(request)
        self._announce_first_token(request)
        engine.outputs.closing(request)
        engine.attribution.close(request, end)
        if request.incomplete and request.reason is None:
            self._observer.request_lost()
            return
        engine.count_closed(request)
        self._observer.request_closed(engine, request, end)
        request.is_closed = True
        if request.queued is None and request.answered is not None and not request.was_refused:
            self.requests.remember_unqueued(request)

    def _announce_first_token(self, request: Request) -> None:
        if request.is_first_token_due and request.first_output is not None:
            request.is_first_token_due = False
            self._observer.first_token(request, request.first_output)

    def _received(self, engine: Engine, event: events.RequestReceived, time: int, pid: int) -> None:
        engine.front_end_pids.add(pid)
        if earlier := self.requests.by_id.get(event.request):  # the id is being used again
            self._close(earlier, time)
        request = self._open(Request.arriving(event.request, engine.key, min(event.arrival, time)), time)
        request.receive(event, time, pid)
        engine.attribution.open(request, time)
        self.requests.take_unqueued(event.request)

    def _queued(self, engine: Engine, event: events.RequestQueued, time: int, pid: int) -> None:
        engine.free_id(event.request, time)
        was_idle = not engine.scheduler.requests and not engine.steps.in_flight
        request = self.requests.by_id.get(event.request)
        if request is not None and request.queued is not None:  # the id is being used again
            self._close(request, time)
            request = None
        if late := self.requests.take_unqueued(event.request):
            request = self._open(late, time)
        request = request or self._open(Request.arriving(event.request, engine.key, time), time)
        if request.account is None or request.engine != engine.key:  # a front end cannot tell which rank will get it
            if request.account is not None:
                self._engine_of(request).attribution.rerouted(request, time)
            engine.attribution.open(request, time)
        request.queue(event, time)
        engine.queued(request, was_idle, time, pid)

    def _finished(self, engine: Engine, event: events.RequestFinished, time: int, pid: int) -> None:
        if (request := engine.finished(event, time)) is not None:
            self._end(request, time)

    def _answered(self, engine: Engine, event: events.RequestAnswered, time: int, pid: int) -> None:
        request = self.requests.by_id.get(event.request)
        if request is not None and request.answered is None:
            request.answered = event
            if pid == request.server_pid:
                request.handed_on = request.end = time
            self._end(request, time)

    def _handed_on(self, engine: Engine, event: events.RequestHandedOn, time: int, pid: int) -> None:
        if (request := self.requests.by_id.get(event.request)) is not None and request.awaits_server:
            request.handed_on = request.end = time
            self._end(request, time)

    def _reply_began(self, engine: Engine, event: events.ReplyBegan, time: int, pid: int) -> None:
        for request in filter(None, map(self.requests.by_id.get, event.requests)):
            request.begin_reply(time)
            self._announce_first_token(request)

    def _replied(self, engine: Engine, event: events.ServerReplied, time: int, pid: int) -> None:
        requests = [*filter(None, map(self.requests.by_id.get, event.requests))]
        # A reply waits for the last of its samples, and that wait is not the server's.
        ready = max((each.handed_on or time for each in requests), default=time)
        for request in requests:
            request.end_reply(event, max(0, event.ended - ready))
            if request.is_whole:
                self._close(request, time)
            elif request.end is not None:
                self.requests.await_other_side(request)

    def _queues_changed(self, engine: Engine, event: events.QueuesChanged, time: int, pid: int) -> None:
        engine.queues_changed(event, time, pid)
        if engine.may_have_missed_ends and event.is_empty:  # an idle engine has no next step in which to say so
            self._end_all_but(engine, (), time)
            engine.restore_as_idle(time)

    def _snapshot(self, engine: Engine, event: events.Snapshot, time: int, pid: int) -> None:
        if event.live is not None:
            self._end_all_but(engine, event.live, time)
        engine.restore(event, time)

    def _end_all_but(self, engine: Engine, live: Iterable[str], time: int) -> None:
        for request in engine.forget_all_but(set(live), time):  # the front end may yet say how they ended
            self._end(request, time)

    def _ranks_synced(self, engine: Engine, event: events.RanksSynced, time: int, pid: int) -> None:
        engine.lockstep.synced(event, self._passes, time)

    def _child_killed(self, engine: Engine, event: events.ChildKilled, time: int, pid: int) -> None:
        for each in self.engines:
            each.killed_child = each.killed_child or (event.pid, event.name)


# Each is called with the instance, the engine that the event names, the event, its time and its process.
INSTANCE_HANDLERS: dict[type[events.Event], Callable[[Instance, Engine, Any, int, int], None]] = {
    events.RequestReceived: Instance._received,
    events.RequestQueued: Instance._queued,
    events.RequestFinished: Instance._finished,
    events.RequestAnswered: Instance._answered,
    events.RequestHandedOn: Instance._handed_on,
    events.ReplyBegan: Instance._reply_began,
    events.ServerReplied: Instance._replied,
    events.QueuesChanged: Instance._queues_changed,
    events.Snapshot: Instance._snapshot,
    events.RanksSynced: Instance._ranks_synced,
    events.ChildKilled: Instance._child_killed,
}
