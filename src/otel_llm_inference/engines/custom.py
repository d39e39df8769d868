"""The books of an engine that describes itself through the public API. Mistakes raise, and the API contains them."""

import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from otel_llm_inference import launch
from otel_llm_inference.facts import BlockSized, EngineSeen, RequestAnswered, RequestReceived
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.probes import compiles, input_dump, startup, warmup
from otel_llm_inference.probes.execution import WorkerSteps
from otel_llm_inference.probes.front_end import caller_context
from otel_llm_inference.probes.ledger import BlockLedger
from otel_llm_inference.probes.place import Place
from otel_llm_inference.probes.scheduling import SchedulerProbe
from otel_llm_inference.schema import attr, span


def _count(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return int(value)


class CustomEngine:
    def __init__(self, name: str, model: str, version: str) -> None:
        self.key = os.urandom(8).hex()
        launch.describe(EngineSeen(self.key, self.key, str(name)[:100], str(version)[:100], str(model)))
        compiles.home = Place(self.key)
        input_dump.does_not_cover("an engine that describes itself through the API")
        self._probe = SchedulerProbe(self.key)
        self._steps = WorkerSteps(self.key, 0)
        self._prompts: dict[str, int] = {}  # every live request
        self._prefilled: dict[str, int] = {}  # while a request's prefill is unfinished
        self._generated: Counter[str] = Counter()
        self._waiting: set[str] = set()
        self._swapped: set[str] = set()
        self._limits: dict[str, int] = {}
        self._ledgers = {"device": BlockLedger(), "host": BlockLedger()}
        self._to_host = self._to_device = 0
        self.is_starting = False

    def start(self) -> None:
        startup.begin()
        self.is_starting = True

    def ready(self, error: BaseException | None = None) -> None:
        if self.is_starting:
            self.is_starting = False
            startup.end(self.key, error)

    def set_kv_cache(self, blocks: int, block_size: int, block_bytes: int, host_blocks: int) -> None:
        self._limits = {"device": _count("blocks", blocks)}
        if _count("host_blocks", host_blocks):
            self._limits["host"] = host_blocks
        launch.describe(BlockSized(self.key, _count("block_bytes", block_bytes)))
        with startup.task(span.KV_CACHE_INIT, self.key, None) as task:
            size = _count("block_size", block_size)
            warmup.note_layout(task, warmup.Layout(blocks, size, 1, blocks * block_bytes, (), "spec"))
            if host_blocks:
                task.attributes[attr.HOST_BLOCKS] = host_blocks
        self._report()

    def add_request(self, id: str, prompt_tokens: int, max_tokens: int | None) -> None:
        if not isinstance(id, str) or id in self._prompts:
            raise ValueError(f"a request's id must be a string that no live request has, not {id!r:.200}")
        most = None if max_tokens is None else _count("max_tokens", max_tokens)
        self.ready()
        self._prompts[id] = _count("prompt_tokens", prompt_tokens)
        self._waiting.add(id)
        launch.emit(RequestReceived(self.key, id, id, time.monotonic_ns(), caller_context(None)))
        self._probe.queued(id, "text_completion", self._prompts[id], most)
        self._report()

    def set_blocks(self, id: str, device: Iterable[int], host: Iterable[int]) -> None:
        self._require_live([id])
        held = {"device": set(device), "host": set(host)}
        for tier, blocks in held.items():
            if blocks and tier not in self._limits:
                raise ValueError(f"set_kv_cache() has declared no {tier} blocks")
        on_host = self._ledgers["host"].held.get(id, set())
        self._to_host += len(held["host"] - self._ledgers["host"].in_use.keys())
        self._to_device += len(on_host - held["host"]) if held["device"] else 0
        for tier, blocks in held.items():
            self._ledgers[tier].restate(id, blocks)
        self._report()

    def preempt_request(self, id: str, swap: bool) -> None:
        self._require_live([id])
        held = {request: len(blocks) for request, blocks in self._ledgers["device"].held.items()}
        self._probe.preempted(id, "swap" if swap else "recompute", self._computed(id), held)
        self._ledgers["device"].release(id)
        (self._swapped if swap else self._waiting).add(id)
        if not swap:
            self._prefilled.pop(id, None)
        self._report()

    def finish_request(self, id: str, reason: str) -> None:
        self._require_live([id])
        ending = str(reason)[:100], self._generated[id]
        computed = self._computed(id)
        for ledger in self._ledgers.values():
            ledger.release(id)
        for table in self._prompts, self._prefilled, self._generated:
            table.pop(id, None)
        self._waiting.discard(id)
        self._swapped.discard(id)
        self._report_blocks()
        self._probe.finished(id, *ending, computed)
        launch.emit(RequestAnswered(self.key, id, *ending))
        self._report()

    def step(
        self, call: Call, prefill: Mapping[str, int], decode: Collection[str], cached: Mapping[str, int]
    ) -> Around:
        decoding = list(decode)
        batch = [*prefill, *decoding]
        self._require_live(batch)
        if not batch:
            return
        self.ready()
        if self._probe.resynchronise(self._prompts):
            self._ledgers["device"].changed_requests.update(self._prompts)
        for id in self._waiting.intersection(batch) if self._waiting else ():
            self._waiting.remove(id)
            self._prefilled[id] = _count("cached", cached.get(id, 0))
            self._probe.admitted(id, self._prefilled[id])
        for id in self._swapped.intersection(batch) if self._swapped else ():
            self._swapped.remove(id)
            self._probe.admitted(id, self._computed(id))
        receivers = [id for id, tokens in prefill.items() if self._advance(id, _count("prefill", tokens))] + decoding
        self._probe.step_scheduled(batch, sum(prefill.values()), len(decoding))
        self._report()
        self._steps.begin()
        yield from self._steps.during(call, is_last=True)
        receivers = receivers if call.error is None else []
        self._generated.update(receivers)
        self._probe.step_completed(receivers, len(receivers))

    def _advance(self, id: str, tokens: int) -> bool:
        """Return whether these tokens end the request's prefill, so that it gets a token."""
        self._prefilled[id] = self._computed(id) + tokens
        if self._prefilled[id] < self._prompts[id] + self._generated[id]:
            return False
        del self._prefilled[id]
        return True

    def _computed(self, id: str) -> int:
        if id in self._waiting:
            return 0
        return self._prefilled.get(id, self._prompts[id] + self._generated[id] - 1)

    def _require_live(self, ids: Iterable[str]) -> None:
        if unknown := set(ids).difference(self._prompts):
            raise ValueError(f"request {unknown.pop()!r:.200} was not added, or has finished")

    def _report(self) -> None:
        self._report_blocks()
        waiting, swapped = len(self._waiting), len(self._swapped)
        running = len(self._prompts) - waiting - swapped
        self._probe.queues(running, waiting, swapped if "host" in self._limits else None)

    def _report_blocks(self) -> None:
        device, host = self._ledgers.values()
        if changed := device.changed_requests | host.changed_requests:
            self._probe.holdings({id: (*device.counts(id), host.counts(id)[0]) for id in changed})
            for ledger in device, host:
                ledger.changed_requests.clear()
                ledger.changed_blocks.clear()
        for tier, limit in self._limits.items():
            active = len(self._ledgers[tier].in_use)
            self._probe.pool(tier, active, 0, limit - active, 0)
        if "host" in self._limits:
            self._probe.moved(self._to_host, self._to_device)
