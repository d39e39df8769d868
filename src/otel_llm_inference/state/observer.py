"""The moments in a fold that leave no lasting mark in the state."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_llm_inference.journal.events import RequestPreempted, StepExecuted
    from otel_llm_inference.state.engine import Engine
    from otel_llm_inference.state.kv_cache.cache import Retained
    from otel_llm_inference.state.requests.request import Request
    from otel_llm_inference.state.slowdowns.detector import Slowdown
    from otel_llm_inference.state.steps.step import Step


class Observer:
    """Override what is of interest."""

    def step_scheduled(self, engine: Engine, step: Step) -> None: ...

    def step_executed(self, engine: Engine, event: StepExecuted, pid: int) -> None: ...

    def step_ended(self, engine: Engine, step: Step, start: int, end: int) -> None: ...

    def time_halted(self, engine: Engine, start: int, end: int) -> int:
        """For how long one of its processes was seen stopped, or collecting garbage."""
        return 0

    def slowdown_ended(self, engine: Engine, slowdown: Slowdown) -> None: ...

    def first_token(self, request: Request, time: int) -> None: ...

    def next_tokens(self, engine: Engine, gap: int, count: int, example: Request | None) -> None:
        """So many requests have each got a token, `gap` after their last."""

    def preempted(self, engine: Engine, event: RequestPreempted, request: Request | None, time: int) -> None: ...

    def request_closed(self, request: Request, end: int) -> None:
        """It closes a second time if its scheduler hears of it only after the first."""

    def request_lost(self) -> None:
        """Its start or its end was in a gap."""

    def blocks_evicted(self, engine: Engine, count: int, idle: int) -> None: ...

    def lease_ended(self, retained: Retained, time: int) -> None: ...

    def blocks_retained(self, engine: Engine, retained: Retained, time: int, is_over: bool) -> None: ...
