"""The open requests of one front end and its engines, and how long each waits for its other side."""

from collections import OrderedDict
from collections.abc import Iterator

from otel_llm_inference.state.freezes import Freezes
from otel_llm_inference.state.requests.request import Request

# How long a request that has ended on one side waits for the other. The wait begins again for as long as the
# scheduler is held up, until the limit.
GRACE_NS = 3_000_000_000
LONGEST_WAIT_NS = 300_000_000_000
MAX_REQUESTS = 250_000
MAX_UNQUEUED = 10_000


class OpenRequests:
    """The requests that a front end or a scheduler has seen, and that have not closed."""

    def __init__(self, freezes: Freezes) -> None:
        self.by_id: OrderedDict[str, Request] = OrderedDict()
        self._freezes = freezes
        self._ending: OrderedDict[str, Request] = OrderedDict()  # one side has done with these
        self._with_server: OrderedDict[str, Request] = OrderedDict()  # the server has yet to hand on or send their ends
        # Closed before any scheduler here had them. One may yet get them, and that is no new request.
        self._unqueued: OrderedDict[str, Request] = OrderedDict()
        self._last_held_up = 0

    def surplus(self) -> Request | None:
        """The request that must go before there is room for another."""
        return next(iter(self.by_id.values())) if len(self.by_id) >= MAX_REQUESTS else None

    def remove(self, request: Request) -> None:
        del self.by_id[request.id]
        self._ending.pop(request.id, None)
        self._with_server.pop(request.id, None)

    def await_other_side(self, request: Request) -> None:
        is_with_server = request.awaits_server or request.awaits_timed_reply
        (self._with_server if is_with_server else self._ending).setdefault(request.id, request)

    def are_awaiting(self, server_pid: int) -> bool:
        return any(each.server_pid == server_pid and each.awaits_server for each in self.by_id.values())

    def stop_awaiting(self, server_pid: int, has_ended: bool) -> Iterator[Request]:
        """The server has ended, or has a gap in its journal. Gives the requests that waited only for it."""
        for request in [each for each in self.by_id.values() if each.server_pid == server_pid]:
            request.is_undelivered |= has_ended and request.awaits_server
            request.server_pid = None
            if self._with_server.pop(request.id, None):
                yield request

    def give_up_replies(self, server_pid: int, time: int) -> None:
        """The server has ended in a stall, so the replies that it had yet to send never went."""
        for request in self.by_id.values():
            if request.server_pid == server_pid and (request.awaits_server or request.awaits_timed_reply):
                request.is_undelivered, request.end = True, time

    def overdue(self, time: int, is_held_up: bool) -> Iterator[Request]:
        """Those that have waited long enough. The caller removes each before it asks for the next."""
        elapsed = self._freezes.elapsed
        while (first := next(iter(self._with_server.values()), None)) and elapsed(
            first.end or 0, time
        ) > LONGEST_WAIT_NS:
            yield first
        if is_held_up:
            self._last_held_up = time
        while first := next(iter(self._ending.values()), None):
            end = first.end or 0
            if elapsed(max(end, self._last_held_up), time) < GRACE_NS and elapsed(end, time) < LONGEST_WAIT_NS:
                return
            yield first

    def remember_unqueued(self, request: Request) -> None:
        self._unqueued[request.id] = request
        if len(self._unqueued) > MAX_UNQUEUED:
            self._unqueued.popitem(last=False)

    def take_unqueued(self, id: str) -> Request | None:
        return self._unqueued.pop(id, None)
