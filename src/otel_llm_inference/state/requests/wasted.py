"""What a request lost to the way in which its engine is set up or called."""

from typing import NamedTuple

from msgspec import Struct

from otel_llm_inference.journal import events


class Crowding(NamedTuple):
    """More compute threads than cores, and what that has cost lately."""

    threads: int  # of one process
    processes: int  # that share the cores
    cores: float
    is_quota: bool  # a cgroup's quota sets that number, and not the CPU affinity
    lost_share: float  # of the threads' time


class Wasted(Struct, gc=False):
    """One request's waste. Times are in nanoseconds, and each lies within the request's parts."""

    imbalance: int = 0  # of its waits, while a peer had room
    peer: str | None = None
    repeated: events.TokensRepeated | None = None
    blocked: events.ClientsLeftWaiting | None = None  # by the call just before its own
    crowding: Crowding | None = None
    lost_to_threads: int = 0
