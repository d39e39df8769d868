"""The books of an engine that describes itself through the public API. Mistakes raise, and the API contains them."""

import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from otel_llm_inference.capture import compiles, input_dump, launch, startup, warmup
from otel_llm_inference.capture.execution import WorkerSteps
from otel_llm_inference.capture.front_end import caller_context
from otel_llm_inference.capture.ledger import BlockLedger
from otel_llm_inference.capture.patching.hook import Around, Call
from otel_llm_inference.capture.place import Place
from otel_llm_inference.capture.scheduling import SchedulerProbe
from otel_llm_inference.journal.events import BlockSized, EngineSeen, RequestAnswered, RequestReceived
from otel_llm_inference.log import logger, printable
from otel_llm_inference.schema import attr, span

_warned: set[str] = set()


def warn_once(call: str, cause: object) -> None:
    if call not in _warned:
        _warned.add(call)
        logger.warning("%s(): %s. Further mistakes in this call are not logged.", call, printable(str(cause)))


def _count(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return int(value)


def _numbers(blocks: Iterable[int]) -> set[int]:
    """A tensor's elements would each hash as a new block."""
    return set(blocks.tolist() if hasattr(blocks, "tolist") else blocks)


def _unknown(id: str) -> str:
    return f"request {id!r:.200} was not added, or has finished"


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
        self._rehearsed: set[str] = set()  # added inside warm-up, so no requests
        self._batch: list[str] = []  # of the open step
        self._ending: dict[str, str] = {}  # finished inside that step, with the reason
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
        blocks, host_blocks = _count("blocks", blocks), _count("host_blocks", host_blocks)
        size, block_bytes = _count("block_size", block_size), _count("block_bytes", block_bytes)
        self._limits = {"device": blocks, "host": host_blocks} if host_blocks else {"device": blocks}
        launch.describe(BlockSized(self.key, block_bytes))
        with startup.task(span.KV_CACHE_INIT, self.key, None) as task:
            warmup.note_layout(task, warmup.Layout(blocks, size, 1, blocks * block_bytes, (), "spec"))
            if host_blocks:
                task.attributes[attr.HOST_BLOCKS] = host_blocks
        self._report()

    def add_request(self, id: str, prompt_tokens: int, max_tokens: int | None) -> None:
        if not isinstance(id, str) or id in self._prompts:
            raise ValueError(f"a request's id must be a string that no live request has, not {id!r:.200}")
        most = None if max_tokens is None else _count("max_tokens", max_tokens)
        if warmup.open_task() is not None:
            self._rehearsed.add(id)
            return
        self._rehearsed.discard(id)
        self.ready()
        self._prompts[id] = _count("prompt_tokens", prompt_tokens)
        self._waiting.add(id)
        launch.record(RequestReceived(self.key, id, id, time.monotonic_ns(), caller_context(None)))
        self._probe.queued(id, "text_completion", self._prompts[id], most)
        self._report()

    def set_blocks(self, id: str, device: Iterable[int], host: Iterable[int]) -> None:
        if not self._is_reported(id):
            return
        held = {"device": _numbers(device), "host": _numbers(host)}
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
        if not self._is_reported(id):
            return
        held = {request: len(blocks) for request, blocks in self._ledgers["device"].held.items()}
        self._probe.preempted(id, "swap" if swap else "recompute", self._computed(id), held)
        self._ledgers["device"].release(id)
        if swap and id not in self._waiting:
            self._swapped.add(id)
        else:
            self._swapped.discard(id)
            self._waiting.add(id)
            self._prefilled.pop(id, None)
        self._report()

    def finish_request(self, id: str, reason: str) -> None:
        if not self._is_reported(id):
            self._rehearsed.remove(id)
        elif id in self._batch:
            self._ending.setdefault(id, reason)
        else:
            self._finish(id, reason)

    def _finish(self, id: str, reason: str) -> None:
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
        launch.record(RequestAnswered(self.key, id, *ending))
        self._report()

    def step(
        self, call: Call, prefill: Mapping[str, int], decode: Collection[str], cached: Mapping[str, int]
    ) -> Around:
        decoding = list(decode)
        prefill = {id: _count("prefill", tokens) for id, tokens in prefill.items()}
        cached = {id: _count("cached", tokens) for id, tokens in cached.items()}
        if unknown := {*prefill, *decoding}.difference(self._prompts):  # the others still make progress
            if (mistaken := unknown - self._rehearsed) and warmup.open_task() is None:
                warn_once("step", _unknown(mistaken.pop()))
            prefill = {id: tokens for id, tokens in prefill.items() if id not in unknown}
            decoding = [id for id in decoding if id not in unknown]
        if not (batch := [*prefill, *decoding]):
            return
        if self._batch:
            warn_once("step", "the step before has not ended, so the times of both are wrong")
        self._batch = batch
        self.ready()
        if self._probe.resynchronise(self._prompts):
            self._ledgers["device"].changed_requests.update(self._prompts)
        for id in self._waiting.intersection(batch) if self._waiting else ():
            self._waiting.remove(id)
            self._prefilled[id] = cached.get(id, 0)
            self._probe.admitted(id, self._prefilled[id])
        for id in self._swapped.intersection(batch) if self._swapped else ():
            self._swapped.remove(id)
            self._probe.admitted(id, self._computed(id))
        receivers = [id for id, tokens in prefill.items() if self._advance(id, tokens)] + decoding
        self._probe.step_scheduled(batch, sum(prefill.values()), len(decoding))
        self._report()
        self._steps.begin()
        yield from self._steps.during(call)
        receivers = receivers if call.error is None else []
        self._generated.update(receivers)
        self._probe.step_completed(receivers, len(receivers))
        self._batch = []
        while self._ending:
            self._finish(*self._ending.popitem())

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

    def _is_reported(self, id: str) -> bool:
        if id not in self._prompts and id not in self._rehearsed:
            raise ValueError(_unknown(id))
        return id in self._prompts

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
