"""Gives each engine its index, and with it the labels of its series."""

from typing import NamedTuple

from otel_llm_inference import text
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr

MAX_VACANT_MODELS = 64


class Identity(NamedTuple):
    """What tells one engine's series from another's."""

    name: str
    number: int
    model: str


class Indexes:
    """The indexes of a launch's engines.

    A new engine takes the index of a forgotten one with the same name and model, and its counters go on from there.
    So a server that recycles its workers makes no new series, and loses nothing while its collector is down.
    """

    def __init__(self) -> None:
        self.vacant: dict[int, Identity] = {}  # in the order in which their engines were forgotten
        self._next = 0

    def take(self, seen: events.EngineSeen) -> Identity:
        kind = seen.name, text.name(seen.model)
        by_kind = {(each.name, each.model): index for index, each in self.vacant.items()}
        if kind not in by_kind and len(by_kind) >= MAX_VACANT_MODELS:  # their series are still waiting for an export
            kind = attr.OTHER, attr.OTHER
        if kind in by_kind:
            return self.vacant.pop(by_kind[kind])
        self._next += 1
        return Identity(kind[0], self._next - 1, kind[1])

    def vacate(self, identity: Identity) -> None:
        self.vacant[identity.number] = identity

    def retire(self, index: int) -> None:
        """The series of this vacant index have ended, so it is never given out again."""
        del self.vacant[index]
