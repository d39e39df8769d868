"""When one engine's queue could have gone to another. The reporter and a report judge by the same rules."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The parts of a request's time that a peer with room would have spared it.
AVOIDABLE = "queue.batch_slots", "queue.token_budget", "queue.kv_blocks", "queue.lora", "preempted"


class Load(NamedTuple):
    """The requests in one engine's scheduler."""

    running: int = 0
    waiting: int = 0

    def has_room_for(self, other: "Load") -> bool:
        """Whether the other has a queue, while this one has none and runs at most half as many requests."""
        return bool(other.waiting) and not self.waiting and 2 * self.running <= other.running


class Room(NamedTuple):
    """A time in which an engine had a queue and a peer had room."""

    start: int
    end: int
    peer: str


def peer_name(index: int | None, rank: int, is_same_engine: bool) -> str:
    if is_same_engine:
        return f"rank {rank}"
    return f"rank {rank} of engine {index}" if rank else f"engine {index}"


def room_during(rooms: Sequence[Room], waits: Iterable[tuple[int, int]]) -> tuple[int, str]:
    """The nanoseconds of these waits in which a peer had room, and the peer that had it longest.

    The rooms are in order of time, and do not overlap.
    """
    by_peer: dict[str, int] = {}
    for start, end in waits:
        for at in range(bisect_right(rooms, start, key=lambda room: room.end), len(rooms)):
            if (room := rooms[at]).start >= end:
                break
            by_peer[room.peer] = by_peer.get(room.peer, 0) + min(end, room.end) - max(start, room.start)
    return sum(by_peer.values()), max(by_peer, key=by_peer.__getitem__, default="")
