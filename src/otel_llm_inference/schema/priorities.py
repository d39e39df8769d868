"""How an engine orders its queue by its requests' priorities."""

import math
from collections.abc import Callable, Mapping

Place = Callable[[int | None], float]  # of a priority in the queue. The lowest goes first


def order(settings: Mapping[str, object]) -> Place | None:
    """None if it ignores priorities. SGLang takes the highest value first by default, and those with none last."""
    if settings.get("policy") == "priority":
        return lambda priority: priority or 0
    if settings.get("enable_priority_scheduling"):
        sign = 1 if settings.get("schedule_low_priority_values_first") else -1
        return lambda priority: math.inf if priority is None else sign * priority
    return None
