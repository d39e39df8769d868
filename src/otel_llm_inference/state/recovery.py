"""What an engine's state does when some of its scheduler's events are missing, until a snapshot puts it right."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from otel_llm_inference.journal import events

if TYPE_CHECKING:
    from otel_llm_inference.state.engine import Engine


class Recovery:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.has_had_gap = self._awaits_snapshot = self._may_have_missed_ends = False

    def gap(self, time: int) -> None:
        engine = self._engine
        engine.steps.in_flight.clear()
        engine.loop.gap(time)
        engine.slowdowns.interrupt()
        engine.accounts.gap()
        engine.cache.gap()
        engine.outputs.interrupt()
        self.has_had_gap = self._awaits_snapshot = self._may_have_missed_ends = True
        for request in engine.open_requests.by_id.values():
            request.incomplete = True

    def emptied(self, time: int) -> None:
        """An idle engine has no next step in which to take a snapshot."""
        if self._may_have_missed_ends:
            self.snapshot(events.Snapshot(self._engine.key, (), live=()), time)

    def snapshot(self, event: events.Snapshot, time: int) -> None:
        engine = self._engine
        if event.live is not None:
            self._keep_only(set(event.live), time)
        for id, (prompt_tokens, outputs) in event.started.items():
            engine.outputs.restore(engine.find_or_add(id, prompt_tokens, time), outputs)
        if self._awaits_snapshot:
            for request in engine.requests.values():  # the steps since the gap had no known batch
                request.incomplete = True
        if self._awaits_snapshot or event.live is not None:
            self._awaits_snapshot = False
            engine.steps.restore_batch(event.batch)
            engine.cache.restore(event.blocks, time)

    def _keep_only(self, live: Collection[str], time: int) -> None:
        """The scheduler's other requests ended unseen, and the front end may yet say how."""
        engine, self._may_have_missed_ends = self._engine, False
        for id in [id for id in engine.requests if id not in live]:
            request = engine.requests[id]
            engine.forget(id, request.prompt_tokens or 0, time)
            request.incomplete = True
            engine.open_requests.end(request, time)
