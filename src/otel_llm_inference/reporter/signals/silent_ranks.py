"""Names the ranks on this host that have not reported, and those that only another host can answer for."""

from collections.abc import Mapping, Sequence
from typing import cast

from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.log import logger
from otel_llm_inference.schema import attr
from otel_llm_inference.state.engine import Engine


def _data_parallel_rank(engine: Engine) -> AttributeValue:
    return engine.attributes.get(attr.DATA_PARALLEL_RANK, 0)


class SilentRanks:
    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines = engines
        self._answers: dict[str, dict[str, list[str]]] = {}  # by instance

    def take(self, event: events.EngineDescribed, is_repeated: bool) -> None:
        """The event is written once its ranks have started, so each that reports has been heard by now."""
        if event.topic not in ("ranks", "engines"):
            return
        engine, places = self._engines[event.engine], cast(Mapping[str, Sequence[int]], event.values)
        if event.topic == "ranks":
            within = _data_parallel_rank(engine)
            name, heard = f"rank {{}} of data-parallel rank {within}" if within else "rank {}", [*engine.ranks]
        else:
            siblings = (each for each in self._engines.values() if each.instance == engine.instance)
            name = "data-parallel rank {}"
            heard = [cast(int, _data_parallel_rank(each)) for each in siblings if each.scheduler_pid is not None]
        silent = [name.format(rank) for rank in places["here"] if rank not in heard]
        elsewhere = [name.format(rank) for rank in places["elsewhere"] if rank not in heard]
        for key, names in (attr.SILENT_RANKS, silent), (attr.REMOTE_RANKS, elsewhere):
            if names:
                self._answers.setdefault(engine.instance, {}).setdefault(key, []).extend(names)
        if silent and not is_repeated:
            logger.warning(
                "No telemetry from %s, on this host. A process that Ray starts needs this package installed, "
                "`otel_llm_inference` in VLLM_PLUGINS if that is set, and the engine's user and journal folder.",
                ", ".join(silent),
            )

    def forget(self, instance: str) -> None:
        self._answers.pop(instance, None)

    def describe(self, engine: Engine) -> dict[str, AttributeValue]:
        return {key: list(dict.fromkeys(names)) for key, names in self._answers.pop(engine.instance, {}).items()}
