"""Any worker's start-up and steps, seen from the wrapper that vLLM puts round every one."""

import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.place import Place
from otel_llm_inference.capture.worker import compiles, warmup
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.engines.vllm.core import per_step
from otel_llm_inference.engines.vllm.core.per_step import workers
from otel_llm_inference.engines.vllm.workers import (
    compile_cache,
    cuda_graphs,
    device_timing,
    executor,
    layout,
    lockstep,
    runner,
)
from otel_llm_inference.native import choose
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import ById, Hot
from otel_llm_inference.schema import attr, span

_cache_configs: ById[Any] = ById()  # by worker
_available_bytes: ById[int] = ById()  # for its KV cache, by worker
_unseen_builds: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # wrapper -> when we joined


def _rank(wrapper: Any) -> int:
    return int(vars(wrapper).get("global_rank", wrapper.rpc_rank))


def _build(call: Call) -> Around:
    startup.act_as("worker")
    startup.begin()
    wrapper = call.instance
    engine = identity.introduce(call["all_kwargs"][wrapper.rpc_rank]["vllm_config"])
    compiles.home = Place(engine, _rank(wrapper))
    with startup.task(span.WORKER_INIT, engine, _rank(wrapper)) as task:
        yield
        task.error = call.error
    if call.error is None:
        _adopt(wrapper)


def join_building(wrapper: Any) -> None:
    """For a process that is inside `init_worker` already."""
    if place.here().task is None:
        _unseen_builds[wrapper] = time.monotonic_ns()
        startup.act_as("worker")
        startup.begin()


def _adopt(wrapper: Any) -> WorkerSteps:
    """Either of the first two calls will do, so that one moved function does not silence the worker."""
    if (steps := workers.get(id(wrapper.worker))) is None:
        steps = workers.attach(wrapper.worker, WorkerSteps(identity.introduce(wrapper.vllm_config), _rank(wrapper)))
        compiles.home = Place(*steps.where)
        patcher.apply_to_class_of(wrapper.worker, WORKER_HOOKS)
        # Ray's compiled graph calls this, and from there the model runner, in place of `execute_model`.
        if hasattr(type(wrapper), "execute_model_ray"):
            patcher.apply_to_object(wrapper, [Hook("vllm.ray.execute", "execute_model_ray", _execute_in_graph)])
    return steps


def _adopt_runner(worker: Any) -> None:
    if model_runner := getattr(worker, "model_runner", None):
        runner.adopt(model_runner)


def _init_device(call: Call) -> Around:
    wrapper, root = call.instance, startup.begin()
    steps = _adopt(wrapper)
    if since := _unseen_builds.pop(wrapper, None):
        startup.past_task(root, span.WORKER_INIT, since, time.monotonic_ns(), *steps.where)
    with startup.task(span.DEVICE_INIT, *steps.where) as task:
        yield
        task.error = call.error
    _adopt_runner(wrapper.worker)
    if call.error is None:
        device_timing.adopt(wrapper.worker, steps)


def _task(name: str) -> Callable[[Call], Around]:
    def reader(call: Call) -> Around:
        if steps := workers.get(id(call.instance)):
            _adopt_runner(call.instance)
            with startup.task(name, *steps.where) as task:
                yield
                task.error = call.error

    return reader


def _profile(call: Call) -> Around:
    if steps := workers.get(id(call.instance)):
        with warmup.phase("profile", *steps.where) as task:
            yield
            task.error = call.error
        if isinstance(call.result, int | float):
            _available_bytes.attach(call.instance, int(call.result))


def _allocate_cache(call: Call) -> Around:
    if steps := workers.get(id(call.instance.worker)):
        config = _cache_configs.attach(call.instance.worker, call["kv_cache_configs"][steps.rank])
        layout.report_block_bytes(steps.engine, call["kv_cache_configs"])
        yield from _cache_task(call, steps, config.num_blocks)


def _resize_cache(call: Call) -> Around:
    if (steps := workers.get(id(call.instance.worker))) and id(call.instance.worker) in _cache_configs:
        yield from _cache_task(call, steps, int(call.first))


def _cache_task(call: Call, steps: WorkerSteps, blocks: int) -> Around:
    config = _cache_configs[id(call.instance.worker)]
    with startup.task(span.KV_CACHE_INIT, *steps.where) as task:
        allocated = layout.describe(config, blocks)
        yield
        task.error = call.error
        if isinstance(made := task.attributes.get(attr.KV_BLOCKS), int):  # said by a plugin's adapter
            allocated = layout.describe(config, made)
        if available := _available_bytes.get(id(call.instance.worker)):
            task.attributes[attr.KV_AVAILABLE_BYTES] = available
        warmup.note_layout(task, layout.with_tensors(allocated, call.instance.worker))


def _execute_in_graph(call: Call) -> Around:
    steps = workers.get(id(call.instance.worker))
    if steps is not None and (tokens := call.first[0].total_num_scheduled_tokens):
        steps.begin(tokens)
        yield from steps.during(call)


def _sleep(call: Call) -> None:
    if steps := workers.get(id(call.instance)):
        steps.warm_again()


WORKER_HOOKS = [
    Hook("vllm.worker.load_model", "load_model", _task(span.MODEL_LOAD)),
    Hook("vllm.worker.profile", "determine_available_memory", _profile),
    Hook("vllm.worker.warmup", "compile_or_warm_up_model", _task(span.WARMUP)),
    Hook("vllm.worker.sleep", "sleep", _sleep, optional=True),
    Hook("vllm.worker.wake_up", "wake_up", _task(span.WARMUP), optional=True),
    Hook(
        "vllm.worker.sample",
        "sample_tokens",
        Hot(choose(per_step.resume_step), choose(per_step.sampled)),
        optional=True,
    ),
    *lockstep.WORKER_HOOKS,
]

_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
HOOKS = [
    Hook("vllm.worker.init", f"{_WRAPPER}.init_worker", _build, ("all_kwargs",)),
    Hook("vllm.worker.device", f"{_WRAPPER}.init_device", _init_device),
    Hook("vllm.worker.kv_cache", f"{_WRAPPER}.initialize_from_config", _allocate_cache, ("kv_cache_configs",)),
    Hook("vllm.worker.kv_resize", f"{_WRAPPER}.extend_kv_cache", _resize_cache, optional=True),
    Hook(
        "vllm.worker.execute", f"{_WRAPPER}.execute_model", Hot(choose(per_step.begin_step), choose(per_step.executed))
    ),
    *compile_cache.HOOKS,
    *cuda_graphs.HOOKS,
    *executor.HOOKS,
    *lockstep.HOOKS,
]
