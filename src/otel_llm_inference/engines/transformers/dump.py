"""The input dump of continuous batching, read from the requests' states once a step's inputs are ready."""

from collections import deque
from contextvars import ContextVar
from itertools import repeat
from operator import attrgetter, getitem, sub
from typing import Any

from otel_llm_inference.capture import input_dump
from otel_llm_inference.capture.input_dump import InputDump, fields, plain
from otel_llm_inference.dump.format import Record
from otel_llm_inference.engines.transformers import lanes, session
from otel_llm_inference.engines.transformers.batch import host_side, prompt_tokens
from otel_llm_inference.engines.transformers.session import Session
from otel_llm_inference.patching.hook import Around, Call, Hook

_BATCHING = (
    "page_size num_blocks max_batch_tokens max_requests_per_batch max_blocks_per_request allow_block_sharing "
    "use_async_batching use_cuda_graph q_padding_interval_size kv_padding_interval_size default_compile_level "
    "scheduler_type safety_margin return_logprobs seed cpu_offload_space per_request_processors"
)
_GENERATION = "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_return_sequences"
_key, _length, _offset, _generated = map(
    attrgetter, ("state.request_id", "query_length", "state.position_offset", "state.generated_tokens")
)


class _Watch:
    """The input dump of one continuous-batching manager."""

    def __init__(self, own: Session, manager: Any, processor: Any) -> None:
        self.session = own
        self.processor = processor
        self.generation = fields(manager.generation_config, _GENERATION)
        self.live: dict[Any, Any] = {}
        self.in_flight: deque[tuple[int, list[Any]]] = deque(maxlen=2)
        model, batching = manager.model, processor.cb_config
        settings = fields(batching, _BATCHING.split() + ["num_sectors"] * (batching.num_blocks is None))
        settings |= self.generation | {
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": model.device.type,
            "attn_implementation": str(model.config._attn_implementation).removeprefix("paged|"),
        }
        unrecorded = [name for name in ("varlen_compile_config", "decode_compile_config") if getattr(batching, name)]
        unrecorded += ["tp_plan"] * (own.ranks > 1)
        name, version = str(model.config.name_or_path), own.lane.seen.version
        self.dump = InputDump("transformers", version, name, own.rank, "scheduler", settings, unrecorded)

    def describe(self, state: Any) -> Record:
        """A soft reset moves the output so far into the prompt, and takes it off the limit."""
        id, tokens = str(state.request_id), list(map(int, state.initial_tokens + state.generated_tokens))
        prompt = prompt_tokens(state)
        sampling = self.generation | plain(state.logit_processor_kwargs) | fields(state, ["eos_token_id"])
        if state.max_new_tokens is not None:
            sampling["max_tokens"] = int(state.max_new_tokens) + len(state.initial_tokens) - prompt
        parent, is_forked, _ = id.rpartition("__child#")
        return {
            "id": id,
            "trace_id": self._trace(id),
            "prompt": tokens[:prompt],
            "output": tokens[prompt:],
            "sampling": sampling,
            "extras": {"forked_from": parent} if is_forked else {},
        }

    def _trace(self, id: str) -> str | None:
        if self.session.lane.key == lanes.served_key:  # only the server's process knows whether there is a caller
            return None
        caller = self.session.caller_of(id)
        headers = caller.trace_headers if caller else None
        return input_dump.callers_trace(headers) or input_dump.own_trace(self.session.lane.instance, id)

    def add(self, state: Any) -> None:
        if state.request_id not in self.live:
            self.dump.write("request", **self.describe(state))
        self.live[state.request_id] = state

    def review(self) -> None:
        """Requests leave by several ways, and a fork joins without being queued."""
        active, waiting = self.processor.scheduler.active_requests, self.processor.scheduler.waiting_requests
        for key in self.live.keys() - active.keys() - waiting.keys():
            status = self.live.pop(key).status.name
            self.dump.write("end", id=str(key), reason={"FINISHED": "stop", "FAILED": "error"}.get(status, "abort"))
        for key in active.keys() - self.live.keys():
            self.add(active[key])

    def step(self) -> None:
        number, entries = self.session.lane.recorder.scheduled_steps, _entries(self.processor)
        self.in_flight.append((number, entries))
        keys, lengths = list(map(_key, entries)), list(map(_length, entries))
        requests = list(map(str, keys))
        groups = [
            map(each.block_table.get, keys, repeat([])) for each in self.processor.cache.cache_allocators.values()
        ]
        self.dump.write(
            "step",
            step=number,
            role="target",
            requests=requests,
            prefix_lengths=list(map(sub, map(_offset, entries), lengths)),
            input_lengths=lengths,
            blocks=dict(zip(requests, zip(*groups, strict=True), strict=True)),
        )


class _Loop:
    """A running generation loop, with its dump once that has begun."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager
        self.watch: _Watch | None = None


_current: ContextVar[_Loop | None] = ContextVar("otel_llm_inference.transformers.dump", default=None)


def _entries(processor: Any) -> list[Any]:
    entries: list[Any] = host_side(processor.inputs_and_outputs).requests_in_batch
    return entries


def _watch() -> _Watch | None:
    return loop.watch if (loop := _current.get()) else None


def _loop(call: Call) -> Around:
    token = _current.set(_Loop(call.instance))
    yield
    if watch := _watch():
        with watch.dump:
            watch.review()
    _current.reset(token)


def _prepare(call: Call) -> Around:
    loop, own = _current.get(), session.running.get()
    if loop is None or own is None or not own.is_driver:
        return
    watch = loop.watch = loop.watch or _Watch(own, loop.manager, call.instance)
    with watch.dump:
        watch.dump.restate_after_loss(lambda: map(watch.describe, watch.live.values()))
    yield
    with watch.dump:
        watch.review()
        if call.result:
            watch.step()


def _update(call: Call) -> Around:
    if (watch := _watch()) is None:
        return
    with watch.dump:
        entries = _entries(call.instance)
        numbers = [number for number, scheduled in watch.in_flight if scheduled is entries]
        outputs = list(map(_generated, entries))
        added = list(map(slice, map(len, outputs), repeat(None)))
    yield
    with watch.dump:
        if call.error is None and numbers:
            requests, tokens = list(map(str, map(_key, entries))), list(map(getitem, outputs, added))
            watch.dump.write("output", step=numbers[0], requests=requests, tokens=tokens)
        watch.review()


def _add(call: Call) -> Around:
    yield
    if call.error is None and (watch := _watch()):
        with watch.dump:
            watch.add(call.first)


def _fail(call: Call) -> None:
    if watch := _watch():
        watch.dump.failed(watch.session.lane.recorder.scheduled_steps, call.first)


def _generate(call: Call) -> None:
    input_dump.does_not_cover("transformers' generate()")


_PACKAGE = "transformers.generation.continuous_batching"
_MANAGER = f"{_PACKAGE}.continuous_api:ContinuousBatchingManager"
_PROCESSOR = f"{_PACKAGE}.continuous_api:ContinuousBatchProcessor"
GENERATE_HOOKS = [
    Hook("transformers.dump.generate", "transformers.generation.utils:GenerationMixin.generate", _generate)
]
# Applied after the adapter's own, so that a step has its number, and a request its caller, when these resume.
HOOKS = [
    Hook("transformers.dump.loop", f"{_MANAGER}._run_generation_loop", _loop),
    Hook("transformers.dump.failure", f"{_MANAGER}._handle_critical_error", _fail),
    Hook("transformers.dump.schedule", f"{_PROCESSOR}.prepare_next_batch", _prepare),
    Hook("transformers.dump.update", f"{_PROCESSOR}.update_batch", _update),
    Hook("transformers.dump.add", f"{_PACKAGE}.scheduler:Scheduler.add_waiting_request", _add),
    *GENERATE_HOOKS,
]
