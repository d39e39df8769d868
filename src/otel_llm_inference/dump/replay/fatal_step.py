"""Which step an engine failed in, from its scheduler's side alone. The black box has the workers' side too."""

from collections.abc import Mapping, Sequence
from typing import Any


def workers_are_apart(settings: Mapping[str, Any]) -> bool:
    """Whether they are in other processes than the scheduler."""
    return settings.get("distributed_executor_backend") not in (None, "uni", "external_launcher")


def among(in_flight: Sequence[int], are_workers_apart: bool) -> int:
    """A worker in the scheduler's process is given each step as it is scheduled. Others take theirs from a queue."""
    return min(in_flight) if are_workers_apart else max(in_flight)
