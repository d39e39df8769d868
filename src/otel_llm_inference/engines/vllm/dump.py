"""The input dump of V1. Workers build their inputs on the device, so the scheduler's orders are recorded."""

from collections.abc import Iterator
from itertools import chain, compress
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.dump.format import Record
from otel_llm_inference.engines.vllm import dump_values, front_end, identity
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.probes import input_dump
from otel_llm_inference.probes.input_dump import InputDump

_outputs, _new_tokens, _request_id = attrgetter("outputs"), attrgetter("new_token_ids"), attrgetter("request_id")


class _Watch:
    def __init__(self, scheduler: Any) -> None:
        config = scheduler.vllm_config
        self.instance, rank = identity.place_of(config)
        settings, unrecorded = dump_values.settings(scheduler), dump_values.unrecorded(config)
        model = str(config.model_config.model)
        self.dump = InputDump("vllm", identity.version(), model, rank, "scheduler", settings, unrecorded)
        self.scheduled = self.completed = 0
        self.ends: list[tuple[str, str]] | None = None  # a list during an update: they follow its output

    def restated(self, scheduler: Any, request: Any) -> Record:
        return dump_values.request(self.instance, request) | {
            "output": list(request.output_token_ids),
            "blocks": scheduler.kv_cache_manager.get_block_ids(request.request_id),
        }

    def live(self, scheduler: Any) -> Iterator[Record]:
        return (self.restated(scheduler, each) for each in scheduler.requests.values() if not each.is_finished())


_watches: WeakKeyDictionary[Any, _Watch] = WeakKeyDictionary()


def _start(call: Call) -> Around:
    yield
    if call.error is None:
        adopt(call.instance.scheduler)


def adopt(scheduler: Any) -> None:
    _watches[scheduler] = _Watch(scheduler)
    patcher.apply_to_class_of(scheduler, SCHEDULER_HOOKS)


def _add(call: Call) -> None:
    watch = _watches.get(call.instance)
    if watch is not None and call.first.request_id not in call.instance.requests:
        with watch.dump:
            watch.dump.write("request", **dump_values.request(watch.instance, call.first))


def _schedule(call: Call) -> Around:
    scheduler = call.instance
    if (watch := _watches.get(scheduler)) is None:
        return
    with watch.dump:
        watch.dump.mend(lambda: watch.live(scheduler))
    yield
    if call.error is None and call.result.num_scheduled_tokens:
        watch.scheduled += 1
        with watch.dump:
            _write_step(watch, scheduler, call.result)


def _write_step(watch: _Watch, scheduler: Any, output: Any) -> None:
    running = output.scheduled_cached_reqs
    requests, prefixes = list(running.req_ids), list(running.num_computed_tokens)
    grown = dict(compress(zip(requests, running.new_block_ids, strict=True), running.new_block_ids))
    replaced = {id: grown.pop(id, ()) for id in getattr(running, "resumed_req_ids", ())}
    for new in output.scheduled_new_reqs:
        requests.append(new.req_id)
        prefixes.append(new.num_computed_tokens)
        replaced[new.req_id] = new.block_ids
        if getattr(scheduler.requests[new.req_id], "resumable", False):  # its prompt may have grown
            watch.dump.write("request", restated=True, **watch.restated(scheduler, scheduler.requests[new.req_id]))
    watch.dump.write(
        "step",
        step=watch.scheduled,
        role="target",
        requests=requests,
        prefix_lengths=prefixes,
        input_lengths=list(map(output.num_scheduled_tokens.__getitem__, requests)),
        blocks=replaced,
        new_blocks=grown,
        draft_tokens=output.scheduled_spec_decode_tokens,
    )


def _update(call: Call) -> Around:
    if (watch := _watches.get(call.instance)) is None:
        return
    ends = watch.ends = []
    yield
    watch.ends = None
    with watch.dump:
        if call.error is None and call.first.total_num_scheduled_tokens:
            watch.completed += 1
            outputs = list(chain.from_iterable(map(_outputs, call.result.values())))
            requests, tokens = list(map(_request_id, outputs)), list(map(_new_tokens, outputs))
            watch.dump.write("output", step=watch.completed, requests=requests, tokens=tokens)
        for id, reason in ends:
            watch.dump.write("end", id=id, reason=reason)


def _free(call: Call) -> None:
    if (watch := _watches.get(call.instance)) is None:
        return
    id, reason = call.first.request_id, str(call.first.get_finished_reason())
    if watch.ends is not None:
        watch.ends.append((id, reason))
    else:
        with watch.dump:
            watch.dump.write("end", id=id, reason=reason)


def _run_step(call: Call) -> Around:
    yield
    if isinstance(call.error, Exception) and (watch := _watches.get(call.instance.scheduler)):
        watch.dump.failed(watch.scheduled, call.error)


def _carry_trace(call: Call) -> Around:
    """Only the front end knows the caller. vLLM passes this header to the scheduler, and never reads it."""
    yield
    request = call["request"]
    if trace_id := input_dump.callers_trace(front_end.caller_of(request)):
        request.trace_headers = {**(request.trace_headers or {}), dump_values.TRACE_HEADER: trace_id}


def _not_covered(call: Call) -> None:
    input_dump.does_not_cover(f"vLLM {identity.version()}'s engine")


SCHEDULER_HOOKS = [
    Hook("vllm.dump.add", "add_request", _add, hot=True),
    Hook("vllm.dump.schedule", "schedule", _schedule, hot=True),
    Hook("vllm.dump.update", "update_from_output", _update, hot=True),
    Hook("vllm.dump.free", "_free_request", _free, hot=True),
]
_CORE = "vllm.v1.engine.core:EngineCore"
HOOKS = [
    Hook("vllm.dump.start", f"{_CORE}.__init__", _start),
    Hook("vllm.dump.failure", f"{_CORE}.step", _run_step, hot=True),
    Hook("vllm.dump.failure", f"{_CORE}.step_with_batch_queue", _run_step, hot=True),
    Hook("vllm.dump.trace", "vllm.v1.engine.output_processor:OutputProcessor.add_request", _carry_trace, ("request",)),
]
V0_HOOKS = [Hook("vllm.dump.v0", "vllm.engine.llm_engine:LLMEngine.__init__", _not_covered)]
EARLY_V1_HOOKS = [Hook("vllm.dump.early_v1", f"{_CORE}.__init__", _not_covered, optional=True)]
