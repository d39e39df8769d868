"""An engine's identity, as spans and metrics show it."""

from otel_llm_inference.exporter import text
from otel_llm_inference.exporter.metrics import Labels
from otel_llm_inference.journal.events import Attributes, AttributeValue, EngineSeen
from otel_llm_inference.schema import attr


class Engine:
    def __init__(self, seen: EngineSeen, index: int) -> None:
        self.key = seen.engine
        self.instance = seen.instance
        self.name = seen.name
        self.version = seen.version
        self.labels: Labels = (
            (attr.ENGINE_NAME, seen.name),
            (attr.ENGINE_INDEX, index),
            (attr.MODEL, text.name(seen.model)),
            *([(attr.DATA_PARALLEL_RANK, seen.data_parallel_rank)] if seen.data_parallel_rank else []),
        )
        self.attributes: dict[str, AttributeValue] = dict(self.labels)
        self.block_bytes: int | None = None
        self.tiers: set[str] = set()
        self.layout: Attributes = {}
        self.scheduler_pid: int | None = None
        self.ranks: dict[int, int] = {}  # those on this host, and their processes
        self.front_end_pids: set[int] = set()
        self.has_ended = False
        self.is_replaced = False

    def labelled(self, *pairs: tuple[str, str | int]) -> Labels:
        return self.labels + pairs


def whereabouts(engine: Engine | None, pid: int, rank: int | None) -> dict[str, AttributeValue]:
    attributes = {**(engine.attributes if engine else {}), attr.PID: pid}
    return attributes if rank is None else {**attributes, attr.RANK: rank}
