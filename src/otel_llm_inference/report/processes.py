"""A start-up's processes, by the names that an operator has for them."""

from collections.abc import Iterable

from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.schema import attr

_ROLES = {"api_server": "API server", "engine_core": "engine core", "worker": "worker", "program": "program"}


class Processes:
    """Only some of a process's spans have its role, and only some its rank."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._roles: dict[tuple[int, int | None], str] = {}
        self._ranks: dict[tuple[int, int | None], int] = {}
        self._all = set()
        for each in spans:
            if attr.PID not in each.attributes:
                continue
            self._all.add(key := _key(each))
            if role := _ROLES.get(each.attributes.text(attr.ROLE) or ""):
                self._roles[key] = role
            if (rank := each.attributes.integer(attr.RANK)) is not None:
                self._ranks[key] = rank

    @property
    def are_several(self) -> bool:
        return len(self._all) > 1

    def name(self, span: Span) -> str | None:
        key = _key(span)
        role, (_, pid) = self._roles.get(key), key
        if role is None:
            return None if pid is None else f"process {pid}"
        alike = [each for each, other in self._roles.items() if other == role]
        if role == "worker" and key in self._ranks:
            role = f"worker of rank {self._ranks[key]}"
            alike = [each for each in alike if self._ranks.get(each) == self._ranks[key]]
        return role if len(alike) == 1 else f"{role} (process {pid})"


def _key(span: Span) -> tuple[int, int | None]:
    return span.launch, span.attributes.integer(attr.PID)
