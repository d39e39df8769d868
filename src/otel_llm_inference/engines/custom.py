"""An engine that describes itself through the public API. Mistakes raise, and the API contains them."""

import operator
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from otel_llm_inference.capture import compiles, input_dump, launch, startup, warmup
from otel_llm_inference.capture.execution import WorkerSteps
from otel_llm_inference.capture.front_end import caller_context
from otel_llm_inference.capture.patching.hook import Around, Call
from otel_llm_inference.capture.place import Place
from otel_llm_inference.capture.scheduling import SchedulerRecorder
from otel_llm_inference.journal.events import (
    BlockPool,
    BlocksChanged,
    BlockSized,
    EngineSeen,
    RequestAnswered,
    RequestReceived,
)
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


def _numbers(blocks: Iterable[int]) -> list[int]:
    return list(map(operator.index, blocks.tolist() if hasattr(blocks, "tolist") else blocks))


def _unknown(id: str) -> str:
    return f"request {id!r:.200} was not added, or has finished"


class CustomEngine:
    def __init__(self, name: str, model: str, version: str) -> None:
        self.key = os.urandom(8).hex()
        launch.describe(EngineSeen(self.key, self.key, str(name)[:100], str(version)[:100], str(model)))
        compiles.home = Place(self.key)
        input_dump.does_not_cover("an engine that describes itself through the API")
        self._recorder = SchedulerRecorder(self.key)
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
        self._blocks: dict[str, tuple[list[int], list[int]]] = {}  # on the device and on the host
        self._grown: dict[str, tuple[list[int], tuple[()]]] = {}  # not yet recorded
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
        pools = [BlockPool(tier, size=size) for tier, size in self._limits.items()]
        self._recorder.describe_tables(pools, [0, 1 if host_blocks else None])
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
        self._recorder.unwritten.append(RequestReceived(self.key, id, id, time.monotonic_ns(), caller_context(None)))
        self._recorder.queued(id, "text_completion", self._prompts[id], most)
        self._report()

    def set_blocks(self, id: str, device: Iterable[int], host: Iterable[int]) -> None:
        if not self._is_reported(id):
            return
        on_device, on_host = _numbers(device), _numbers(host)
        for tier, blocks in ("device", on_device), ("host", on_host):
            if blocks and tier not in self._limits:
                raise ValueError(f"set_kv_cache() has declared no {tier} blocks")
        device_before, host_before = self._blocks.get(id, ([], []))
        has_grown = on_host == host_before and on_device[: len(device_before)] == device_before
        if has_grown and device_before and id in self._recorder.batch and not self._batch:
            # The next step is near, and all that grow for it share its record.
            self._grown.setdefault(id, ([], ()))[0].extend(on_device[len(device_before) :])
            self._blocks[id] = on_device, on_host
        else:
            self._hold(id, on_device, on_host)
            self.flush()

    def _hold(self, id: str, device: list[int], host: list[int]) -> None:
        if self._blocks.pop(id, ([], [])) != (device, host):
            self._record_growth()  # first, since it may be a peak
            self._recorder.blocks(BlocksChanged(self.key, tables={id: (device, host)}))
        if device or host:
            self._blocks[id] = device, host

    def _record_growth(self) -> None:
        if grown := self._grown:
            self._grown = {}
            self._recorder.blocks(BlocksChanged(self.key, grown))

    def flush(self) -> None:
        self._record_growth()
        self._recorder.flush()

    def preempt_request(self, id: str, swap: bool) -> None:
        if not self._is_reported(id):
            return
        held = {request: len(set(device)) for request, (device, _) in self._blocks.items()}
        self._recorder.preempted(id, "swap" if swap else "recompute", self._computed(id), held)
        if id in self._blocks:
            self._hold(id, [], self._blocks[id][1])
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
        if id in self._blocks:
            self._hold(id, [], [])
        for table in self._prompts, self._prefilled, self._generated:
            table.pop(id, None)
        self._waiting.discard(id)
        self._swapped.discard(id)
        self._recorder.finished(id, *ending, computed)
        self._recorder.unwritten.append(RequestAnswered(self.key, id, *ending))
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
        for id in self._waiting.intersection(batch) if self._waiting else ():
            self._waiting.remove(id)
            self._prefilled[id] = cached.get(id, 0)
            self._recorder.admitted(id, self._prefilled[id], self._prompts[id])
        for id in self._swapped.intersection(batch) if self._swapped else ():
            self._swapped.remove(id)
            self._recorder.admitted(id, self._computed(id), self._prompts[id])
        receivers = [id for id, tokens in prefill.items() if self._advance(id, tokens)] + decoding
        self._recorder.step_scheduled(batch, sum(prefill.values()), len(decoding))
        self._report()
        if self._recorder.is_snapshot_due(len(self._prompts)):
            running = self._recorder.batch | self._blocks.keys()
            started = {id: (self._prompts[id], self._generated[id]) for id in running}
            self._recorder.snapshot(self._prompts, started, BlocksChanged(self.key, tables=dict(self._blocks)))
        self._steps.begin()
        yield from self._steps.during(call)
        receivers = receivers if call.error is None else []
        self._generated.update(receivers)
        self._recorder.step_completed(
            len(receivers), () if len(receivers) == len(batch) else [*{*batch} - {*receivers}]
        )
        self._recorder.flush()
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
        waiting, swapped = len(self._waiting), len(self._swapped)
        running = len(self._prompts) - waiting - swapped
        self._recorder.queues(running, waiting, swapped if "host" in self._limits else None)
        self.flush()
