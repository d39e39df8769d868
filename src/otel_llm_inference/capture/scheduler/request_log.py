"""A log line for each finished request. It must reach the program's own handlers, so it is made in its process."""

from collections.abc import Iterable

from otel_llm_inference.journal import events
from otel_llm_inference.log import logger, printable
from otel_llm_inference.state.kv_cache.block_tables import BlockTables


class RequestLog:
    """The block counts of one engine's requests, kept for the line that is logged when each ends."""

    def __init__(self, engine: str) -> None:
        self._tables = BlockTables(events.BlockTablesDescribed(engine, [], []))
        self._tiers: set[str] = set()
        self._peaks: dict[str, tuple[int, int]] = {}

    def read(self, recorded: Iterable[events.Event]) -> None:
        for event in recorded:
            match event:
                case events.BlocksChanged():
                    for id, (device, _, host) in self._tables.apply(event).items():
                        if peaks := self._peaks.get(id):
                            self._peaks[id] = max(device, peaks[0]), max(host, peaks[1])
                case events.PoolChanged():
                    self._tiers.add(event.tier)
                case events.RequestQueued():
                    self._peaks[event.request] = 0, 0
                case events.RequestFinished() if event.request in self._peaks:
                    self._log(event, *self._peaks.pop(event.request))
                case events.BlockTablesDescribed():
                    self._tables.describe(event)
                    self._tiers.update(tier for tier, _, size in event.pools if size is not None)
                case events.Snapshot(live=list(live)):
                    self._peaks = {id: self._peaks[id] for id in self._peaks.keys() & live}

    def _log(self, event: events.RequestFinished, device: int, host: int) -> None:
        on_host = f"peak CPU blocks {host}" if "host" in self._tiers else "CPU blocks not reported"
        logger.info(
            "request %s finished (%s) after %d tokens%s",
            printable(event.request[:200]),
            printable(event.reason),
            event.output_tokens,
            f": peak KV blocks {device}, {on_host}" if "device" in self._tiers else "",
        )
