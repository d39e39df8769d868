"""Any worker's start-up and steps, seen from the wrapper that vLLM puts round every one."""

import os
import time
from collections.abc import Callable
from contextvars import Token
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.capture import compiles, place, startup, warmup
from otel_llm_inference.capture.execution import WorkerSteps
from otel_llm_inference.capture.patching import patcher
from otel_llm_inference.capture.patching.guard import guard
from otel_llm_inference.capture.patching.hook import Around, Call, Hook
from otel_llm_inference.capture.patching.hot import ById, Hot
from otel_llm_inference.capture.place import Place
from otel_llm_inference.engines.vllm import cuda_graphs, executor, identity, layout, runner
from otel_llm_inference.schema import attr, span


@dataclass
class _Worker:
    steps: WorkerSteps
    cache_config: Any = None


_Entered = tuple[WorkerSteps, Token[Place]]
_workers: ById[_Worker] = ById()
_unseen_builds: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # wrapper -> when we joined
_sample_guard = guard("vllm.worker.sample")  # without that hook, nothing later would end a step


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
    if call.error is None:
        _adopt(wrapper)


def join_building(wrapper: Any) -> None:
    """For a process that is inside `init_worker` already."""
    if place.current.get().task is None:
        _unseen_builds[wrapper] = time.monotonic_ns()
        startup.begin()


def _adopt(wrapper: Any) -> _Worker:
    """Either of the first two calls will do, so that one moved function does not silence the worker."""
    if (known := _workers.get(id(wrapper.worker))) is None:
        steps = WorkerSteps(identity.introduce(wrapper.vllm_config), _rank(wrapper))
        known = _workers.attach(wrapper.worker, _Worker(steps))
        compiles.home = Place(*known.steps.where)
        patcher.apply_to_class_of(wrapper.worker, WORKER_HOOKS)
        # Ray's compiled graph calls this, and from there the model runner, in place of `execute_model`.
        if hasattr(type(wrapper), "execute_model_ray"):
            patcher.apply_to_object(wrapper, [Hook("vllm.ray.execute", "execute_model_ray", _execute_in_graph)])
    return known


def _adopt_runner(worker: Any) -> None:
    if model_runner := getattr(worker, "model_runner", None):
        runner.adopt(model_runner)


def _init_device(call: Call) -> Around:
    wrapper, root = call.instance, startup.begin()
    known = _adopt(wrapper)
    if since := _unseen_builds.pop(wrapper, None):
        startup.past_task(root, span.WORKER_INIT, since, time.monotonic_ns(), *known.steps.where)
    with startup.task(span.DEVICE_INIT, *known.steps.where) as task:
        yield
        task.error = call.error
    _adopt_runner(wrapper.worker)


def _task(name: str) -> Callable[[Call], Around]:
    def reader(call: Call) -> Around:
        if known := _workers.get(id(call.instance)):
            _adopt_runner(call.instance)
            with startup.task(name, *known.steps.where) as task:
                yield
                task.error = call.error

    return reader


def _profile(call: Call) -> Around:
    if known := _workers.get(id(call.instance)):
        with warmup.phase("profile", *known.steps.where) as task:
            yield
            task.error = call.error


def _allocate_cache(call: Call) -> Around:
    if known := _workers.get(id(call.instance.worker)):
        known.cache_config = call["kv_cache_configs"][known.steps.rank]
        layout.report_block_bytes(known.steps.engine, call["kv_cache_configs"])
        yield from _cache_task(call, known, known.cache_config.num_blocks)


def _resize_cache(call: Call) -> Around:
    if (known := _workers.get(id(call.instance.worker))) and known.cache_config is not None:
        yield from _cache_task(call, known, int(call.first))


def _cache_task(call: Call, known: _Worker, blocks: int) -> Around:
    with startup.task(span.KV_CACHE_INIT, *known.steps.where) as task:
        allocated = layout.describe(known.cache_config, blocks)
        yield
        task.error = call.error
        if isinstance(made := task.attributes.get(attr.KV_BLOCKS), int):  # said by a plugin's adapter
            allocated = layout.describe(known.cache_config, made)
        warmup.note_layout(task, layout.with_tensors(allocated, call.instance.worker))


def _begin_step(wrapper: Any, output: Any) -> _Entered | None:
    known = _workers.get(id(wrapper.worker))
    if known is None or not (tokens := output.total_num_scheduled_tokens):
        return None
    known.steps.begin(tokens)
    return known.steps, known.steps.enter()


def _executed(entered: _Entered, wrapper: Any, output: Any, result: Any, error: BaseException | None) -> None:
    """With no result, the step goes on in `sample_tokens`."""
    steps, token = entered
    steps.leave(token, result is not None or _sample_guard.state in (None, "stopped"), error)


def _execute_in_graph(call: Call) -> Around:
    known = _workers.get(id(call.instance.worker))
    if known is not None and (tokens := call.first[0].total_num_scheduled_tokens):
        known.steps.begin(tokens)
        yield from known.steps.during(call)


def _resume_step(worker: Any, grammar: Any) -> _Entered | None:
    known = _workers.get(id(worker))
    return (known.steps, known.steps.enter()) if known is not None and known.steps.is_open else None


def _sampled(entered: _Entered, worker: Any, grammar: Any, result: Any, error: BaseException | None) -> None:
    steps, token = entered
    steps.leave(token, True, error)


def _sleep(call: Call) -> None:
    if known := _workers.get(id(call.instance)):
        known.steps.warm_again()


def _load_saved_model(call: Call) -> Around:
    if os.path.exists(call["aot_compilation_path"]):
        with compiles.compiling("aot_load", {}) as compile:
            yield
            compile.error = call.error
            compile.note_cache(hit=call.result is not None)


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
    Hook("vllm.worker.sample", "sample_tokens", Hot(_resume_step, _sampled), optional=True),
]

_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
HOOKS = [
    Hook("vllm.worker.init", f"{_WRAPPER}.init_worker", _build, ("all_kwargs",)),
    Hook("vllm.worker.device", f"{_WRAPPER}.init_device", _init_device),
    Hook("vllm.worker.kv_cache", f"{_WRAPPER}.initialize_from_config", _allocate_cache, ("kv_cache_configs",)),
    Hook("vllm.worker.kv_resize", f"{_WRAPPER}.extend_kv_cache", _resize_cache, optional=True),
    Hook("vllm.worker.execute", f"{_WRAPPER}.execute_model", Hot(_begin_step, _executed)),
    Hook("vllm.compile_cache", "vllm.compilation.backends:CompilerManager.load", _own_cache_lookup, optional=True),
    Hook(
        "vllm.compile_cache.aot",
        "vllm.compilation.decorators:_try_load_aot_compiled_fn",
        _load_saved_model,
        ("aot_compilation_path",),
        optional=True,
    ),
    *cuda_graphs.HOOKS,
    *executor.HOOKS,
]
