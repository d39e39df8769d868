"""An engine that describes itself through the public API. Mistakes raise, and the API contains them."""

import os
import time
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from otel_llm_inference import launch, text
from otel_llm_inference.capture import input_dump, place, startup
from otel_llm_inference.capture.front_end import caller_context, tenant_of
from otel_llm_inference.capture.place import Place
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.capture.scheduler.table_listing import MAX_CHANGE_IDS, TableLister
from otel_llm_inference.capture.worker import compiles, warmup
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.engines import api_arguments as arguments
from otel_llm_inference.engines.api_arguments import Mistake, or_else, shown, warn_once
from otel_llm_inference.journal.events import (
    BlockPool,
    BlocksChanged,
    BlockSized,
    EngineSeen,
    RequestAnswered,
    RequestReceived,
)
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.schema import attr, span


class Pool:
    """One tier of the KV cache. Block numbers are only names: engines count from 0, 1, or on from another tier's."""

    def __init__(self) -> None:
        self.declared: int | None = None
        self._holders: Counter[int] = Counter()

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def size(self) -> int:
        """A pool that was made smaller is so only once its blocks have been given up."""
        return max(self.declared or 0, len(self._holders))

    def in_use_after(self, gained: set[int], lost: set[int]) -> int:
        holders = self._holders
        return len(holders) + sum(each not in holders for each in gained) - sum(holders[each] == 1 for each in lost)

    def change(self, gained: Iterable[int], lost: Iterable[int]) -> None:
        self._holders.update(gained)
        for block in lost:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]


def _unknown(argument: str, id: str) -> Mistake:
    return Mistake(argument, f"request {shown(id)} was not added, or has finished (in {argument})")


def _discarded(key: str, pid: int) -> None:
    """A finaliser can run in the middle of a record, so this one is written later. A fork drops only its copy."""
    if pid == os.getpid() and launch.is_on():
        launch.flush_soon(lambda: launch.discard(key))


class CustomEngine:
    """The adapter behind one `Engine` of the public API."""

    def __init__(self, name: str, model: str, version: str) -> None:
        self.key = os.urandom(8).hex()
        name, model, version = (
            or_else("unknown", "Engine", arguments.text, *each)
            for each in (("name", name), ("model", model), ("version", version))
        )
        launch.describe(EngineSeen(self.key, self.key, name[:100], version[:100], model))
        weakref.finalize(self, _discarded, self.key, os.getpid()).atexit = False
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
        self._pools = {"device": Pool(), "host": Pool()}
        self._limits: dict[str, int] = {}  # as recorded
        self._is_shrinking = False
        self._blocks: dict[str, tuple[list[int], list[int]]] = {}  # on the device and on the host
        self._grown: dict[str, tuple[list[int], tuple[()]]] = {}  # not yet recorded
        blocks = self._blocks
        self._lister = TableLister(self._recorder, lambda id: blocks.get(id, ()))
        self.is_starting = False

    def start(self) -> None:
        startup.begin(has_only_dummy_inputs=False)
        self.is_starting = True

    def ready(self, error: BaseException | None = None) -> None:
        if self.is_starting:
            self.is_starting = False
            startup.end(self.key, error)

    def set_kv_cache(self, pools: arguments.Pools) -> None:
        blocks, size, block_bytes, host_blocks = pools
        self._pools["device"].declared, self._pools["host"].declared = blocks, host_blocks or None
        launch.describe(BlockSized(self.key, block_bytes))
        self.flush()
        self._describe_pools()
        with startup.task(span.KV_CACHE_INIT, self.key, None) as task:
            warmup.note_layout(task, warmup.Layout(blocks, size, 1, blocks * block_bytes, (), "spec"))
            if host_blocks:
                task.attributes[attr.HOST_BLOCKS] = host_blocks
        self._report()

    def _describe_pools(self) -> None:
        sizes = {tier: pool.size for tier, pool in self._pools.items() if pool.declared is not None}
        self._is_shrinking = any(size != self._pools[tier].declared for tier, size in sizes.items())
        if sizes != self._limits:
            self._limits = sizes
            pools = [BlockPool(tier, size=size) for tier, size in sizes.items()]
            self._recorder.describe_tables(pools, [0, 1 if "host" in sizes else None])

    def add_request(self, id: str, prompt_tokens: int, max_tokens: int | None, sender: str | None) -> None:
        if (id := arguments.request_id("request_id", id)) in self._prompts:
            raise Mistake("request_id", f"request_id must be a string that no live request has, not {shown(id)}")
        most = arguments.optional_count("add_request", "max_tokens", max_tokens, arguments.LARGEST)
        if warmup.open_task() is not None:
            self._rehearsed.add(id)
            return
        self._prompts[id] = arguments.count("prompt_tokens", prompt_tokens)
        self._rehearsed.discard(id)
        self.ready()
        self._waiting.add(id)
        named = None if sender is None else arguments.or_else(None, "add_request", arguments.text, "tenant", sender)
        received = RequestReceived(self.key, id, id, time.monotonic_ns(), caller_context(None))
        received.tenant = text.name(named) if named else tenant_of(None)
        self._recorder.unwritten.append(received)
        self._recorder.queued(id, "text_completion", self._prompts[id], most)
        self._report()

    def set_blocks(self, id: str, device: Iterable[int], host: Iterable[int]) -> None:
        if (id := self._known(id)) not in self._prompts:
            return
        on_device = [*dict.fromkeys(arguments.block_numbers("device", device))]
        on_host = [*dict.fromkeys(arguments.block_numbers("host", host))]
        device_before, host_before = self._blocks.get(id, ([], []))
        has_grown = on_host == host_before and on_device[: len(device_before)] == device_before
        self._count_blocks(id, on_device, on_host)
        is_small = len(on_device) - len(device_before) <= MAX_CHANGE_IDS
        if has_grown and is_small and device_before and id in self._recorder.batch and not self._batch:
            # The next step is near, and all that grow for it share its record.
            self._grown.setdefault(id, ([], ()))[0].extend(on_device[len(device_before) :])
            self._blocks[id] = on_device, on_host
        else:
            self._hold(id, on_device, on_host)
            self.flush()

    def _count_blocks(self, id: str, device: list[int], host: list[int]) -> None:
        """Nothing changes unless both pools have room."""
        changes = []
        for tier, before, after in zip(self._pools, self._blocks.get(id, ([], [])), (device, host), strict=True):
            if before == after:
                continue
            pool, old, new = self._pools[tier], set(before), set(after)
            gained, lost = new - old, old - new
            if after and pool.declared is None:
                raise Mistake(tier, f"set_kv_cache() has declared no {tier} blocks")
            if (in_use := pool.in_use_after(gained, lost)) > pool.size:
                raise Mistake(tier, f"{tier} would put {in_use} different blocks in use, in a pool of {pool.declared}")
            changes.append((pool, gained, lost))
        for pool, gained, lost in changes:
            pool.change(gained, lost)

    def _release(self, id: str, keeps_host: bool) -> None:
        if id in self._blocks:
            host = self._blocks[id][1] if keeps_host else []
            self._count_blocks(id, [], host)
            self._hold(id, [], host)

    def _hold(self, id: str, device: list[int], host: list[int]) -> None:
        before = self._blocks.pop(id, ([], []))
        if device or host:
            self._blocks[id] = device, host
        if before != (device, host):
            self._record_growth()  # first, since it may be a peak
            tables, sizes = self._lister.changed([id])
            self._recorder.blocks(BlocksChanged(self.key, tables=tables, sizes=sizes))

    def _record_growth(self) -> None:
        if grown := self._grown:
            self._grown = {}
            self._recorder.blocks(BlocksChanged(self.key, grown))

    def _count_pools(self) -> None:
        """The reporter counts them from the ids, and cannot where it has been given the size of a table."""
        for tier in self._limits if self._lister.has_given_sizes else ():
            pool = self._pools[tier]
            self._recorder.pool(tier, pool.in_use, 0, pool.size - pool.in_use, 0)

    def flush(self) -> None:
        self._record_growth()
        self._count_pools()
        self._recorder.flush()
        if self._is_shrinking:
            self._describe_pools()

    def preempt_request(self, id: str, swap: bool) -> None:
        if (id := self._known(id)) not in self._prompts:
            return
        swap = or_else(False, "preempt_request", arguments.flag, "swap", swap)
        held = {request: len(device) for request, (device, _) in self._blocks.items()}
        self._recorder.preempted(id, "swap" if swap else "recompute", self._computed(id), held)
        self._release(id, keeps_host=True)
        if swap and id not in self._waiting:
            self._swapped.add(id)
        else:
            self._swapped.discard(id)
            self._waiting.add(id)
            self._prefilled.pop(id, None)
        self._report()

    def finish_request(self, id: str, reason: str) -> None:
        reason = or_else("unknown", "finish_request", arguments.text, "reason", reason)[:100]
        if (id := self._known(id)) not in self._prompts:
            self._rehearsed.remove(id)
        elif id in self._batch:
            self._ending.setdefault(id, reason)
        else:
            self._finish(id, reason)

    def _finish(self, id: str, reason: str) -> None:
        ending = reason, self._generated[id]
        computed = self._computed(id)
        self._release(id, keeps_host=False)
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
        prefill, decoding = self._batch_of(prefill, decode)
        cached = arguments.step_tokens("cached", cached)
        if not (batch := [*prefill, *decoding]):
            return
        if self._batch:
            warn_once("step", Mistake("overlap", "the step before has not ended, so the times of both are wrong"))
        self._batch = batch
        self.ready()
        for id in self._waiting.intersection(batch) if self._waiting else ():
            self._waiting.remove(id)
            self._prefilled[id] = min(cached.get(id, 0), length := self._prompts[id] + self._generated[id])
            if cached.get(id, 0) > length:
                warn_once("step", Mistake("cached", f"cached gives {shown(id)} more tokens than its {length}"))
            self._recorder.admitted(id, self._prefilled[id], self._prompts[id])
        for id in self._swapped.intersection(batch) if self._swapped else ():
            self._swapped.remove(id)
            self._recorder.admitted(id, self._computed(id), self._prompts[id])
        receivers = [id for id, tokens in prefill.items() if self._advance(id, tokens)] + decoding
        self._recorder.step_scheduled(batch, sum(prefill.values()), len(decoding), prefills=prefill)
        self._record_growth()
        self._lister.list_slice()
        self._report()
        if self._recorder.is_snapshot_due(len(self._prompts)):
            running = self._recorder.batch | self._blocks.keys()
            started = {id: (self._prompts[id], self._generated[id]) for id in running}
            blocks = self._lister.snapshot(self._blocks)
            self._count_pools()
            self._recorder.snapshot(self._prompts, started, blocks)
        self._steps.begin()
        token = self._steps.enter()
        yield
        self._steps.ended = time.monotonic_ns()
        with arguments.in_one_context("step"):
            place.current.reset(token)
        self._steps.end(call.error)
        receivers = receivers if call.error is None else []
        self._generated.update(self._prompts.keys() & receivers)  # in overlapping steps, one may have finished
        self._recorder.step_completed(
            len(receivers), () if len(receivers) == len(batch) else [*{*batch} - {*receivers}]
        )
        self._recorder.flush()
        self._batch = []
        while self._ending:
            self._finish(*self._ending.popitem())

    def _batch_of(self, prefill: object, decode: object) -> tuple[dict[str, int], list[str]]:
        """Each live request once. The others still make progress when one is a mistake."""
        tokens, decoding = arguments.step_tokens("prefill", prefill), arguments.step_requests("decode", decode)
        named = {*tokens, *decoding}
        if len(named) < len(tokens) + len(decoding):
            warn_once("step", Mistake("repeat", "decode names a request twice, or one that is in prefill"))
            decoding = [id for id in dict.fromkeys(decoding) if id not in tokens]
        if unknown := named.difference(self._prompts):
            if (mistaken := unknown - self._rehearsed) and warmup.open_task() is None:
                id = mistaken.pop()
                warn_once("step", _unknown("prefill" if id in tokens else "decode", id))
            tokens = {id: count for id, count in tokens.items() if id not in unknown}
            decoding = [id for id in decoding if id not in unknown]
        return tokens, decoding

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

    def _known(self, id: str) -> str:
        if (id := arguments.request_id("request_id", id)) not in self._prompts and id not in self._rehearsed:
            raise _unknown("request_id", id)
        return id

    def _report(self) -> None:
        waiting, swapped = len(self._waiting), len(self._swapped)
        running = len(self._prompts) - waiting - swapped
        self._recorder.queues(running, waiting, swapped if "host" in self._limits else None)
        self.flush()
