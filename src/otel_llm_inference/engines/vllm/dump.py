"""The input dump of V1. Workers build their inputs on the device, so the scheduler's orders are recorded."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from otel_llm_inference import native
from otel_llm_inference.capture import input_dump
from otel_llm_inference.capture.input_dump import InputDump
from otel_llm_inference.dump.format import Record
from otel_llm_inference.dump.queue import Sender
from otel_llm_inference.engines.vllm import dump_values, identity
from otel_llm_inference.engines.vllm.serving import front_end
from otel_llm_inference.native import choose
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import ById, Hot

_outputs, _new_tokens, _request_id = attrgetter("outputs"), attrgetter("new_token_ids"), attrgetter("request_id")
_admission = attrgetter("req_id", "num_computed_tokens", "block_ids")


class _Watch:
    """The input dump of one scheduler."""

    __slots__ = ("completed", "dump", "ended", "has_had_sessions", "instance", "is_updating", "scheduled")

    def __init__(self, scheduler: Any) -> None:
        config = scheduler.vllm_config
        self.instance, rank = identity.place_of(config)
        settings, unrecorded = dump_values.settings(scheduler), dump_values.unrecorded(config)
        model = str(config.model_config.model)
        self.dump = InputDump("vllm", identity.version(), model, rank, "scheduler", settings, unrecorded)
        self.scheduled = self.completed = 0
        self.is_updating = self.has_had_sessions = False
        self.ended: list[Any] = []  # during an update: their ends follow its output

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


def dump_request(scheduler: Any, request: Any) -> None:
    watch = _watches.get(id(scheduler))
    if watch is not None and request.request_id not in scheduler.requests:
        with watch.dump:
            watch.has_had_sessions |= bool(getattr(request, "resumable", False))
            watch.dump.write("request", **dump_values.request(watch.instance, request))


def restate_dump(scheduler: Any, _: Any) -> _Watch | None:
    if (watch := _watches.get(id(scheduler))) is not None and watch.dump.is_broken:
        with watch.dump:
            watch.dump.restate_after_loss(partial(watch.live, scheduler))
    return watch


def dump_step(watch: _Watch, scheduler: Any, _: Any, output: Any, error: BaseException | None) -> None:
    if error is not None or not output.num_scheduled_tokens:
        return
    watch.scheduled += 1
    with watch.dump:
        running, new = output.scheduled_cached_reqs, list(map(_admission, output.scheduled_new_reqs))
        for id, _, _ in new if watch.has_had_sessions else ():
            if scheduler.requests[id].resumable:  # its prompt may have grown
                watch.dump.write("request", restated=True, **watch.restated(scheduler, scheduler.requests[id]))
        rows = running.req_ids, running.num_computed_tokens, running.new_block_ids
        resumed, tokens = list(getattr(running, "resumed_req_ids", ())), output.num_scheduled_tokens
        watch.dump.copy("scheduled", watch.scheduled, *rows, resumed, new, tokens, output.scheduled_spec_decode_tokens)


def await_output(scheduler: Any, _: Any) -> _Watch | None:
    if (watch := _watches.get(id(scheduler))) is not None:
        watch.is_updating = True
    return watch


def dump_output(watch: _Watch, scheduler: Any, step: Any, by_client: Any, error: BaseException | None) -> None:
    ended, watch.ended, watch.is_updating = watch.ended, [], False
    with watch.dump:
        if error is None and step.total_num_scheduled_tokens:
            watch.completed += 1
            outputs = list(chain.from_iterable(map(_outputs, by_client.values())))
            watch.dump.copy(
                "sampled", watch.completed, list(map(_request_id, outputs)), list(map(_new_tokens, outputs))
            )
        for request in ended:
            watch.dump.copy("ended", request.request_id, str(request.get_finished_reason()))


def dump_end(scheduler: Any, request: Any) -> None:
    if (watch := _watches.get(id(scheduler))) is not None and watch.is_updating:
        watch.ended.append(request)
    elif watch is not None:
        with watch.dump:
            watch.dump.copy("ended", request.request_id, str(request.get_finished_reason()))


def dump_failure(_: object, core: Any, first: Any, result: Any, error: BaseException | None) -> None:
    if isinstance(error, Exception) and (watch := _watches.get(id(core.scheduler))) is not None:
        watch.dump.failed(watch.scheduled, error)


def _carry_trace(call: Call) -> Around:
    """Only the front end knows the trace. vLLM passes this header to the scheduler, and never reads it."""
    yield
    request = call["request"]
    trace_id = input_dump.callers_trace(front_end.caller_of(request))
    if trace_id is None and (group := front_end.group_of(call)) and (engine := front_end.engine_of(call.instance)):
        trace_id = input_dump.own_trace(identity.instance_of(engine), group)
    if trace_id:
        request.trace_headers = {**(request.trace_headers or {}), dump_values.TRACE_HEADER: trace_id}


def _not_covered(call: Call) -> None:
    input_dump.does_not_cover(f"vLLM {identity.version()}'s engine")


if native.extension is not None:
    native.extension.bind_dump(
        (_Watch, InputDump, Sender),
        (_watches, _admission, dump_values.SAMPLING, dump_values.sampling_values, dump_values.extra_values),
        (dump_request, restate_dump, dump_step, dump_output, dump_end, dump_failure),
    )

SCHEDULER_HOOKS = [
    Hook("vllm.dump.add", "add_request", Hot(choose(dump_request))),
    Hook("vllm.dump.schedule", "schedule", Hot(choose(restate_dump), choose(dump_step))),
    Hook("vllm.dump.update", "update_from_output", Hot(choose(await_output), choose(dump_output))),
    Hook("vllm.dump.free", "_free_request", Hot(choose(dump_end))),
]
_CORE = "vllm.v1.engine.core:EngineCore"
HOOKS = [
    Hook("vllm.dump.start", f"{_CORE}.__init__", _start),
    Hook("vllm.dump.failure", f"{_CORE}.step", Hot(None, choose(dump_failure))),
    Hook("vllm.dump.failure", f"{_CORE}.step_with_batch_queue", Hot(None, choose(dump_failure))),
    Hook("vllm.dump.trace", "vllm.v1.engine.output_processor:OutputProcessor.add_request", _carry_trace, ("request",)),
]
V0_HOOKS = [Hook("vllm.dump.v0", "vllm.engine.llm_engine:LLMEngine.__init__", _not_covered)]
EARLY_V1_HOOKS = [Hook("vllm.dump.early_v1", f"{_CORE}.__init__", _not_covered, optional=True)]
