"""The plain facts about an engine, which all of its parts read."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import Attributes
from otel_llm_inference.state.requests.request import Request

Thread = tuple[int, int]  # a process id and a native thread id


@dataclass(slots=True, eq=False)
class Scheduler:
    """An engine's scheduler as it last described itself: its processes, its queues and its requests."""

    engine: str  # the engine's key
    instance: str
    pid: int | None = None  # none until it is heard from, and always if it is on another host
    loop_thread: int | None = None
    ranks: dict[int, int] = field(default_factory=dict)  # the process of each of its workers on this host
    gpus: dict[int, str] = field(default_factory=dict)  # the UUID of each of those workers' GPU
    descriptions: dict[str, Attributes] = field(default_factory=dict)  # by topic
    roles: set[str] = field(default_factory=set)  # prefill and decode, where those are on different engines
    requests: dict[str, Request] = field(default_factory=dict)  # running or waiting, oldest first
    queues: events.QueuesChanged | None = None
    has_queued_work: bool = False  # it has requests, and is not paused
    has_had_work_since: int = 0
    last_heard: int = 0

    def reported(self, id: str) -> Request | None:
        """The request, unless its arrival was missed. Such a request only fills a row of the batch."""
        request = self.requests.get(id)
        return request if request is not None and request.queued is not None else None

    def threads(self) -> Iterator[Thread]:
        """The thread of its loop, and then the main thread of each worker in another process."""
        if self.pid is not None and self.loop_thread is not None:
            yield self.pid, self.loop_thread
            yield from ((pid, pid) for pid in set(self.ranks.values()) - {self.pid})
