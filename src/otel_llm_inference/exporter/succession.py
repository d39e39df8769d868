"""Finds engines that a program has replaced, whose pools and queues are no longer reported."""

from otel_llm_inference.exporter.engine import Engine

# Engines that run side by side end together with their program, and each keeps its last values.
OUTLIVED_NS = 3_000_000_000


class Succession:
    def __init__(self) -> None:
        self._engines: list[Engine] = []  # those not replaced, oldest first
        self._end_times: dict[str, int] = {}

    def started(self, engine: Engine) -> None:
        for earlier in self._engines:
            earlier.is_replaced = earlier.has_ended and earlier.instance != engine.instance
        self._engines.append(engine)
        self._forget_replaced()

    def tick(self, time: int) -> None:
        """`llm = LLM(...)` starts the new engine before it lets go of the old one."""
        for at, engine in enumerate(self._engines):
            if engine.has_ended and time - self._end_times.setdefault(engine.key, time) >= OUTLIVED_NS:
                later = self._engines[at + 1 :]
                engine.is_replaced = any(each.instance != engine.instance and not each.has_ended for each in later)
        self._forget_replaced()

    def _forget_replaced(self) -> None:
        self._engines = [engine for engine in self._engines if not engine.is_replaced]
