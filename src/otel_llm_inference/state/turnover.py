"""Engines that come and go: which have been replaced, and which can be forgotten."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from otel_llm_inference.journal import events
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.indexes import Indexes
from otel_llm_inference.state.instance import Instance

# Engines that run side by side end together with their program, and each keeps its last values.
OUTLIVED_NS = 3_000_000_000
MAX_ENDED_INSTANCES = 8
MAX_FORGOTTEN_KEYS = 1024


class Turnover:
    """What a launch remembers of its ended engines, which is bounded however many there have been."""

    def __init__(self) -> None:
        self.indexes = Indexes()
        self._over_since: dict[str, int] = {}  # by instance, oldest first
        self._end_times: dict[str, int] = {}  # by engine
        self._forgotten: dict[str, tuple[events.EngineSeen, bool]] = {}  # and whether each had ended

    def introduce(self, engine: Engine, earlier: Iterable[Engine]) -> None:
        for each in earlier:
            each.is_replaced |= each.has_ended and each.instance != engine.instance
        _, engine.has_ended = self._forgotten.pop(engine.key, (engine.seen, False))

    def note_replacements(self, engines: Collection[Engine], time: int) -> None:
        """`llm = LLM(...)` starts the new engine before it lets go of the old one."""
        current = [engine for engine in engines if not engine.is_replaced]
        for at, engine in enumerate(current):
            if engine.has_ended and time - self._end_times.setdefault(engine.key, time) >= OUTLIVED_NS:
                later = current[at + 1 :]
                engine.is_replaced = any(each.instance != engine.instance and not each.has_ended for each in later)

    def to_forget(self, instances: Mapping[str, Instance], busy: Container[str | None], time: int) -> Iterator[str]:
        """All instances that are over but the last few. One with an engine in `busy` is kept."""
        for key, instance in instances.items():
            if instance.is_over:
                self._over_since.setdefault(key, time)
            else:
                self._over_since.pop(key, None)
        for key, since in list(self._over_since.items())[:-MAX_ENDED_INSTANCES]:
            engines = instances[key].engines
            # A process that is still alive may have the last events of a request, or of a crash, to record.
            is_quiet = time - since >= OUTLIVED_NS or not any(each.pids for each in engines)
            if is_quiet and not any(each.key in busy for each in engines):
                yield key

    def forget(self, key: str, instance: Instance) -> None:
        del self._over_since[key]
        for engine in instance.engines:
            self._end_times.pop(engine.key, None)
            self._forgotten[engine.key] = engine.seen, engine.has_ended
            if len(self._forgotten) > MAX_FORGOTTEN_KEYS:
                del self._forgotten[next(iter(self._forgotten))]
        self.indexes.vacate(instance.identity)

    def with_introductions(self, recorded: Iterable[events.Event]) -> Iterable[events.Event]:
        """The events to apply, in which a forgotten engine that is heard from again is first introduced again."""
        return self._reintroduce(recorded) if self._forgotten else recorded

    def _reintroduce(self, recorded: Iterable[events.Event]) -> Iterator[events.Event]:
        for event in recorded:
            if forgotten := self._forgotten.get(getattr(event, "engine", "")):
                seen, had_ended = forgotten
                if had_ended and isinstance(event, events.LastingEvent) and type(event) is not events.StartupEnded:
                    continue  # a fork repeats all that its parent has described
                yield seen
            yield event
