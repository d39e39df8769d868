"""The compiles of one step, which every request in that step waits for."""

from otel_llm_inference.ids import SpanIds

MAX_LINKS = 32


class CompileWait:
    """The compiles that one step waits for."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.compiles: dict[SpanIds, tuple[int, int | None]] = {}  # start, and end once it is known

    def until(self, limit: int) -> list[tuple[int, int]]:
        """The intervals before `limit` in which some compile ran. Ranks compile side by side."""
        merged: list[tuple[int, int]] = []
        times = list(self.compiles.values())  # spans are built on another thread
        for start, end in sorted((start, min(end or limit, limit)) for start, end in times):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        return merged

    @property
    def links(self) -> tuple[SpanIds, ...]:
        return tuple(self.compiles)[:MAX_LINKS]
