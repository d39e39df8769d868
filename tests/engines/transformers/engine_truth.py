"""Counts a continuous-batching engine's own tables, at every step, to hold the reporter's figures against."""

import math
from collections import Counter, defaultdict
from unittest.mock import patch

from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.offloading_manager import OffloadingManager

from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder


def _by(seen, name, *keys):
    return {tuple(point[key] for key in keys): point.value for point in seen.points(name) if point.value}


def _nonzero(counts):
    return {key: value for key, value in counts.items() if value}


def _host_side(processor):
    ios = processor.inputs_and_outputs
    return ios.io_pairs[ios.current_pair].host_io if processor.use_async_batching else ios


class Truth:
    def __init__(self, reporter):
        self._reporter = reporter
        self.steps = []  # each one's requests and tokens
        self.outcomes = []  # as recorded: how many got a token from each step, and who did not
        self.preemptions = Counter()
        self.moved = Counter()
        self.peaks = defaultdict(Counter)
        self.most_shared = self.resets_while_decoding = self.recomputed = 0
        self.differences = []
        self._on_host = {}
        self._reached = Counter()  # the furthest position of each request in any batch

    def __enter__(self):
        step, offload = ContinuousBatchingManager._generation_step, OffloadingManager.offload_requests

        def checked_step(manager):
            self._compare(manager.batch_processor)
            step(manager)

        def counted_offload(offloader):
            before = dict(offloader.scheduler.active_requests)
            result = offload(offloader)
            for request in before.keys() - offloader.scheduler.active_requests.keys():
                swapped = offloader.scheduler.waiting_requests[request].is_cpu_offloaded
                self.preemptions[request, "swap" if swapped else "recompute"] += 1
                self.resets_while_decoding += not swapped and bool(before[request].generated_tokens)
            return result

        update, complete, completed = ContinuousBatchProcessor.update_batch, SchedulerRecorder.step_completed, []

        def noted_completion(recorder, tokens, without_output, *times):
            completed.append((tokens, sorted(without_output)))
            complete(recorder, tokens, without_output, *times)

        def checked_update(processor):
            states = [each.state for each in _host_side(processor).requests_in_batch]
            before = [len(each.generated_tokens) for each in states]
            completed.clear()
            try:
                update(processor)
            finally:
                gains = {
                    str(it.request_id): len(it.generated_tokens) - had for it, had in zip(states, before, strict=True)
                }
                expected = sum(gains.values()), sorted(id for id, gain in gains.items() if not gain)
                self.outcomes += completed
                if completed not in ([], [expected]):
                    self.differences.append((len(self.steps), completed[:], expected))

        self._patches = [
            patch.object(ContinuousBatchProcessor, "update_batch", checked_update),
            patch.object(SchedulerRecorder, "step_completed", noted_completion),
            patch.object(ContinuousBatchingManager, "_generation_step", checked_step),
            patch.object(OffloadingManager, "offload_requests", counted_offload),
        ]
        for each in self._patches:
            each.start()
        return self

    def __exit__(self, *_):
        for each in self._patches:
            each.stop()

    def _compare(self, processor):
        io = _host_side(processor)
        self.steps.append((sorted(str(each.state.request_id) for each in io.requests_in_batch), io.total_seqlen_q))
        for each in io.requests_in_batch:
            id, end = each.state.request_id, each.state.position_offset
            self.recomputed += max(0, min(end, self._reached[id]) - (end - each.query_length))
            self._reached[id] = max(end, self._reached[id])
        expected, seen = self._count(processor), self._reporter.read()
        reported = {
            "holdings": _by(seen, "kv_cache.request.usage", "request.id", "tier"),
            "bytes": _by(seen, "kv_cache.memory.usage", "tier", "kv_cache.state"),
            "shared": seen.total("kv_cache.shared"),
            "queues": _by(seen, "request.active", "request.state"),
            "preemptions": _by(seen, "preemptions", "preemption.mode"),
            "moved": _by(seen, "kv_cache.io", "direction"),
            "fill": round(seen.total("kv_cache.fill"), 9),
        }
        if reported != expected:  # an assertion here would be caught by the engine's loop
            self.differences.append((len(self.steps), reported, expected))

    def _count(self, processor):
        cache, offloader, scheduler = processor.cache, processor.offloading_manager, processor.scheduler
        unit = math.gcd(*(each.bytes_per_block for each in cache.cache_allocators.values()))
        holdings, sizes, shared, filled = Counter(), Counter(), 0, 0
        for name, group in cache.cache_allocators.items():
            weight, page = group.bytes_per_block // unit, group.tokens_per_page
            holders, slots = Counter(block for table in group.block_table.values() for block in table), {}
            for request, table in group.block_table.items():
                holdings[request, "device"] += len(table) * weight
                shared += sum(holders[block] > 1 for block in table) * weight
                tokens = min(scheduler.active_requests[request].position_offset, getattr(group, "sliding_window", 1e9))
                slots |= {block: min(page, tokens - at * page) for at, block in enumerate(table)}
            filled += sum(slots.values()) / page * group.bytes_per_block
            sizes["device", "active"] += len(holders) * group.bytes_per_block
            sizes["device", "cached"] += len(group.ledger.cached_blocks) * group.bytes_per_block
            for request, tables in offloader._request_id_to_cpu_blocks.items():
                holdings[request, "host"] += len(tables[name]) * weight
                sizes["host", "active"] += len(tables[name]) * group.bytes_per_block
        sizes["device", "free"] = cache.compute_free_capacity(relative=False)
        sizes["device", "reserved"] = cache.cache_tensor.nbytes - cache.num_sectors * cache.bytes_per_sector
        if hasattr(offloader, "_cpu_tensor"):
            sizes["host", "free"] = offloader._cpu_tensor.nbytes - sizes["host", "active"]
        self._remember(holdings, shared)
        swapped = sum(state.is_cpu_offloaded for state in scheduler.waiting_requests.values())
        queues = len(scheduler.active_requests), len(scheduler.waiting_requests) - swapped, swapped
        return {
            "holdings": _nonzero(holdings),
            "bytes": _nonzero(sizes),
            "shared": shared,
            "queues": _nonzero(dict(zip([("running",), ("waiting",), ("swapped",)], queues, strict=True))),
            "preemptions": dict(Counter((mode,) for _, mode in self.preemptions.elements())),
            "moved": _nonzero(self.moved),
            "fill": round(filled / sizes["device", "active"], 9),
        }

    def _remember(self, holdings, shared):
        on_host = {request: blocks for (request, tier), blocks in holdings.items() if tier == "host"}
        self.moved["to_host",] += sum(on_host[request] for request in on_host.keys() - self._on_host.keys())
        for request in self._on_host.keys() - on_host.keys():
            self.moved["to_device",] += self._on_host[request] * ((request, "device") in holdings)
        self._on_host, self.most_shared = on_host, max(self.most_shared, shared)
        for (request, tier), blocks in holdings.items():
            self.peaks[request][tier] = max(self.peaks[request][tier], blocks)
