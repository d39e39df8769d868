"""The input dump of V1. Workers build their inputs on the device, so the scheduler's orders are recorded."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from otel_llm_inference.capture import input_dump
from otel_llm_inference.capture.input_dump import InputDump
from otel_llm_inference.capture.patching import patcher
from otel_llm_inference.capture.patching.hook import Around, Call, Hook
from otel_llm_inference.capture.patching.hot import ById, Hot
from otel_llm_inference.dump.format import Record
from otel_llm_inference.engines.vllm import dump_values, front_end, identity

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


_watches: ById[_Watch] = ById()


def _start(call: Call) -> Around:
    yield
    if call.error is None:
        adopt(call.instance.scheduler)


def adopt(scheduler: Any) -> None:
    _watches.attach(scheduler, _Watch(scheduler))
    patcher.apply_to_class_of(scheduler, SCHEDULER_HOOKS)


def _add(scheduler: Any, request: Any) -> None:
    watch = _watches.get(id(scheduler))
    if watch is not None and request.request_id not in scheduler.requests:
        with watch.dump:
            watch.dump.write("request", **dump_values.request(watch.instance, request))


def _schedule(scheduler: Any, _: Any) -> _Watch | None:
    if (watch := _watches.get(id(scheduler))) is not None and watch.dump.is_broken:
        with watch.dump:
            watch.dump.mend(partial(watch.live, scheduler))
    return watch


def _scheduled(watch: _Watch, scheduler: Any, _: Any, output: Any, error: BaseException | None) -> None:
    if error is None and output.num_scheduled_tokens:
        watch.scheduled += 1
        with watch.dump:
            _write_step(watch, scheduler, output)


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


def _update(scheduler: Any, _: Any) -> _Watch | None:
    if (watch := _watches.get(id(scheduler))) is not None:
        watch.ends = []
    return watch


def _updated(watch: _Watch, scheduler: Any, step: Any, by_client: Any, error: BaseException | None) -> None:
    ends, watch.ends = watch.ends, None
    with watch.dump:
        if error is None and step.total_num_scheduled_tokens:
            watch.completed += 1
            outputs = list(chain.from_iterable(map(_outputs, by_client.values())))
            requests, tokens = list(map(_request_id, outputs)), list(map(_new_tokens, outputs))
            watch.dump.write("output", step=watch.completed, requests=requests, tokens=tokens)
        for id, reason in ends or ():
            watch.dump.write("end", id=id, reason=reason)


def _free(scheduler: Any, request: Any) -> None:
    if (watch := _watches.get(id(scheduler))) is None:
        return
    reason = str(request.get_finished_reason())
    if watch.ends is not None:
        watch.ends.append((request.request_id, reason))
    else:
        with watch.dump:
            watch.dump.write("end", id=request.request_id, reason=reason)


def _run_step(core: Any, _: Any) -> _Watch | None:
    return _watches.get(id(core.scheduler))


def _ran_step(watch: _Watch, core: Any, _: Any, result: Any, error: BaseException | None) -> None:
    if isinstance(error, Exception):
        watch.dump.failed(watch.scheduled, error)


def _carry_trace(call: Call) -> Around:
    """Only the front end knows the caller. vLLM passes this header to the scheduler, and never reads it."""
    yield
    request = call["request"]
    if trace_id := input_dump.callers_trace(front_end.caller_of(request)):
        request.trace_headers = {**(request.trace_headers or {}), dump_values.TRACE_HEADER: trace_id}


def _not_covered(call: Call) -> None:
    input_dump.does_not_cover(f"vLLM {identity.version()}'s engine")


SCHEDULER_HOOKS = [
    Hook("vllm.dump.add", "add_request", Hot(_add)),
    Hook("vllm.dump.schedule", "schedule", Hot(_schedule, _scheduled)),
    Hook("vllm.dump.update", "update_from_output", Hot(_update, _updated)),
    Hook("vllm.dump.free", "_free_request", Hot(_free)),
]
_CORE = "vllm.v1.engine.core:EngineCore"
HOOKS = [
    Hook("vllm.dump.start", f"{_CORE}.__init__", _start),
    Hook("vllm.dump.failure", f"{_CORE}.step", Hot(_run_step, _ran_step)),
    Hook("vllm.dump.failure", f"{_CORE}.step_with_batch_queue", Hot(_run_step, _ran_step)),
    Hook("vllm.dump.trace", "vllm.v1.engine.output_processor:OutputProcessor.add_request", _carry_trace, ("request",)),
]
V0_HOOKS = [Hook("vllm.dump.v0", "vllm.engine.llm_engine:LLMEngine.__init__", _not_covered)]
EARLY_V1_HOOKS = [Hook("vllm.dump.early_v1", f"{_CORE}.__init__", _not_covered, optional=True)]
