"""What one engine's requests lose to uneven load, a missing cache, blocking calls and too many threads."""

from collections import deque

from otel_llm_inference.journal import events
from otel_llm_inference.schema import imbalance
from otel_llm_inference.schema.imbalance import Room
from otel_llm_inference.state.requests.request import PREEMPTED, QUEUE, Request
from otel_llm_inference.state.requests.wasted import Crowding, Wasted
from otel_llm_inference.state.scheduler import Scheduler
from otel_llm_inference.state.totals import Totals

KEPT_ROOMS = 512
KEPT_CALLS = 4  # a request can close after the call that follows its own has returned
# A call follows another at once if the gap is within this time, or within this share of the first call.
PROMPT_GAP_NS, PROMPT_GAP_SHARE = 100_000_000, 0.25
_IN_STEPS = "prefill", "decode", "interference"


class Waste:
    """The signs of waste in one engine, from which each request gets its share when it closes."""

    def __init__(self, scheduler: Scheduler, totals: Totals) -> None:
        self._scheduler, self._totals = scheduler, totals
        self.pools: dict[int, events.ThreadPoolSeen] = {}  # by process
        self.crowding: Crowding | None = None  # the reporter measures it from outside
        self._rooms: deque[Room] = deque(maxlen=KEPT_ROOMS)
        self._blocking_calls: deque[tuple[int, events.ClientsLeftWaiting]] = deque(maxlen=KEPT_CALLS)

    def peer_had_room(self, room: Room) -> None:
        if self._rooms and (last := self._rooms[-1]).end == room.start and last.peer == room.peer:
            self._rooms[-1] = last._replace(end=room.end)
        else:
            self._rooms.append(room)

    def tokens_repeated(self, event: events.TokensRepeated) -> None:
        self._totals.repeated_tokens[event.uses_cache] += event.tokens
        if request := self._scheduler.reported(event.request):
            _of(request).repeated = event

    def clients_left_waiting(self, event: events.ClientsLeftWaiting, time: int) -> None:
        self._blocking_calls.append((time, event))

    def closed(self, request: Request) -> None:
        if (account := request.whole_account) is None:
            return
        spent = self._totals.waste_nanoseconds
        if self._rooms and (avoidable := sum(account.parts.get(part, 0) for part in imbalance.AVOIDABLE)):
            phases = (each for each in (*request.earlier_phases, request.phase) if each.name in (QUEUE, PREEMPTED))
            waits = ((each.start, each.end or request.end or each.start) for each in phases)
            nanoseconds, peer = imbalance.room_during(self._rooms, waits)
            if nanoseconds := min(nanoseconds, round(avoidable)):
                _of(request).imbalance, _of(request).peer = nanoseconds, peer
                spent["imbalance"] += nanoseconds
        if self._blocking_calls and (blocked := self._take_call_before(request)):
            _of(request).blocked = blocked
            spent["blocking_call"] += blocked.waited
        if crowding := self.crowding:
            lost = round(crowding.lost_share * sum(account.parts.get(part, 0) for part in _IN_STEPS))
            _of(request).crowding, _of(request).lost_to_threads = crowding, lost
            spent["cpu_threads"] += lost

    def _take_call_before(self, request: Request) -> events.ClientsLeftWaiting | None:
        """If the engine rests after a call, the server's other clients were waiting for something else."""
        for at, (end, call) in enumerate(self._blocking_calls):
            if 0 <= request.arrival - end <= max(PROMPT_GAP_NS, PROMPT_GAP_SHARE * call.nanoseconds):
                del self._blocking_calls[at]
                return call
        return None


def _of(request: Request) -> Wasted:
    if request.wasted is None:
        request.wasted = Wasted()
    return request.wasted
