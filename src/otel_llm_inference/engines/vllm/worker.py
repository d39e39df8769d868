"""Any worker's start-up and steps, seen from the wrapper that vLLM puts round every one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.engines.vllm import cuda_graphs, identity, layout, runner
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.probes import compiles, startup, warmup
from otel_llm_inference.probes.execution import WorkerSteps
from otel_llm_inference.probes.place import Place
from otel_llm_inference.schema import attr, span


@dataclass
class _Worker:
    steps: WorkerSteps
    cache_config: Any = None

    @property
    def where(self) -> tuple[str, int]:
        return self.steps.engine, self.steps.rank


_workers: WeakKeyDictionary[Any, _Worker] = WeakKeyDictionary()


def _rank(wrapper: Any) -> int:
    return int(vars(wrapper).get("global_rank", wrapper.rpc_rank))


def _build(call: Call) -> Around:
    startup.begin()
    wrapper = call.instance
    engine = identity.introduce(call["all_kwargs"][wrapper.rpc_rank]["vllm_config"])
    compiles.home = Place(engine, _rank(wrapper))
    with startup.task(span.WORKER_INIT, engine, _rank(wrapper)) as task:
        yield
        task.error = call.error


def _init_device(call: Call) -> Around:
    wrapper = call.instance
    known = _workers[wrapper.worker] = _Worker(WorkerSteps(identity.introduce(wrapper.vllm_config), _rank(wrapper)))
    patcher.apply_to_class_of(wrapper.worker, WORKER_HOOKS)
    with startup.task(span.DEVICE_INIT, *known.where) as task:
        yield
        task.error = call.error
    if model_runner := getattr(wrapper.worker, "model_runner", None):
        runner.adopt(model_runner)


def _task(name: str) -> Callable[[Call], Around]:
    def reader(call: Call) -> Around:
        if known := _workers.get(call.instance):
            with startup.task(name, *known.where) as task:
                yield
                task.error = call.error

    return reader


def _profile(call: Call) -> Around:
    if known := _workers.get(call.instance):
        with warmup.phase("profile", *known.where) as task:
            yield
            task.error = call.error


def _allocate_cache(call: Call) -> Around:
    if known := _workers.get(call.instance.worker):
        known.cache_config = call["kv_cache_configs"][known.steps.rank]
        layout.report_block_bytes(known.steps.engine, call["kv_cache_configs"])
        yield from _cache_task(call, known, known.cache_config.num_blocks)


def _resize_cache(call: Call) -> Around:
    if known := _workers.get(call.instance.worker):
        yield from _cache_task(call, known, call.first)


def _cache_task(call: Call, known: _Worker, blocks: int) -> Around:
    with startup.task(span.KV_CACHE_INIT, *known.where) as task:
        allocated = layout.describe(known.cache_config, blocks)
        yield
        task.error = call.error
        if isinstance(made := task.attributes.get(attr.KV_BLOCKS), int):  # said by a plugin's adapter
            allocated = layout.describe(known.cache_config, made)
        warmup.note_layout(task, layout.with_tensors(allocated, call.instance.worker))


def _execute(call: Call) -> Around:
    known = _workers.get(call.instance.worker)
    if known is not None and call.first.total_num_scheduled_tokens:
        known.steps.begin()
        yield from known.steps.during(call, is_last=False)


def _sample(call: Call) -> Around:
    known = _workers.get(call.instance)
    if known is not None and known.steps.is_open:
        yield from known.steps.during(call, is_last=True)


def _sleep(call: Call) -> None:
    if known := _workers.get(call.instance):
        known.steps.warm_again()


def _own_cache_lookup(call: Call) -> Around:
    yield
    if (compile := compiles.current()) and not call.instance.disable_cache:
        compile.note_cache(hit=call.result is not None)


WORKER_HOOKS = [
    Hook("vllm.worker.load_model", "load_model", _task(span.MODEL_LOAD)),
    Hook("vllm.worker.profile", "determine_available_memory", _profile),
    Hook("vllm.worker.warmup", "compile_or_warm_up_model", _task(span.WARMUP)),
    Hook("vllm.worker.sleep", "sleep", _sleep, optional=True),
    Hook("vllm.worker.wake_up", "wake_up", _task(span.WARMUP), optional=True),
    Hook("vllm.worker.sample", "sample_tokens", _sample, optional=True),
]

_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
HOOKS = [
    Hook("vllm.worker.init", f"{_WRAPPER}.init_worker", _build, ("all_kwargs",)),
    Hook("vllm.worker.device", f"{_WRAPPER}.init_device", _init_device),
    Hook("vllm.worker.kv_cache", f"{_WRAPPER}.initialize_from_config", _allocate_cache, ("kv_cache_configs",)),
    Hook("vllm.worker.kv_resize", f"{_WRAPPER}.extend_kv_cache", _resize_cache, optional=True),
    Hook("vllm.worker.execute", f"{_WRAPPER}.execute_model", _execute),
    Hook("vllm.compile_cache", "vllm.compilation.backends:CompilerManager.load", _own_cache_lookup, optional=True),
    *cuda_graphs.HOOKS,
]
