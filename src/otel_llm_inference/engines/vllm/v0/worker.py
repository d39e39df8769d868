"""Any V0 worker's start-up and steps. It is found through the wrapper that builds it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.place import Place, Task
from otel_llm_inference.capture.worker import compiles, warmup
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.engines.vllm.v0 import identity
from otel_llm_inference.engines.vllm.workers import layout
from otel_llm_inference.journal.events import BlockSized
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr, span


def _dummy_run(call: Call) -> Around:
    batch, above = (call.get("max_num_seqs", 1), call["max_num_batched_tokens"]), warmup.open_task()
    if above is not None and above.name == span.WARMUP_PHASE:
        warmup.note_batch(above, *batch)
    else:
        yield from warmup.around(call, "prefill", *batch)


def _capture_all(call: Call) -> Around:
    yield from warmup.around(call, "capture", None, None)


def _capture_one(call: Call) -> Around:
    size = call["input_ids"].shape[0]
    yield from warmup.around(call, "capture", size, size)


# These mark warm-up phases. Each device has its own model runner, so every one is optional.
RUNNER_HOOKS = [
    Hook("vllm.v0.runner.dummy_run", "_dummy_run", _dummy_run, ("max_num_batched_tokens",), optional=True),
    Hook("vllm.v0.runner.capture", "capture_model", _capture_all, optional=True),
]
_CAPTURE_HOOKS = [
    Hook(
        "vllm.v0.runner.capture_batch",
        "vllm.worker.model_runner:CUDAGraphRunner.capture",
        _capture_one,
        ("input_ids",),
        optional=True,
    )
]


@dataclass
class _Worker:
    """What we keep for one V0 worker."""

    steps: WorkerSteps
    block_size: int
    parallel_config: Any
    blocks: int = 0
    last_batch: object = None


_workers: WeakKeyDictionary[Any, _Worker] = WeakKeyDictionary()


def _build(call: Call) -> Around:
    above, wrapper = place.here().task, call.instance
    if not identity.is_in_use() or (above is not None and above.name == span.WORKER_INIT):  # a draft model's worker
        return
    startup.act_as("worker")
    # From 0.7 a wrapper is given every rank's arguments.
    arguments = call.first[wrapper.rpc_rank] if "rpc_rank" in vars(wrapper) else call.kwargs
    engine, rank = identity.introduce(identity.config_in(arguments, "model_config")), int(arguments["rank"])
    compiles.home = Place(engine, rank)
    with startup.task(span.WORKER_INIT, engine, rank) as task:
        yield
        task.error = call.error
    if call.error is None:
        cache, parallel = (identity.config_in(arguments, part) for part in ("cache_config", "parallel_config"))
        _workers[wrapper.worker] = _Worker(WorkerSteps(engine, rank), cache.block_size, parallel)
        patcher.apply_to_class_of(wrapper.worker, WORKER_HOOKS)
        if model_runner := getattr(wrapper.worker, "model_runner", None):
            patcher.apply_to_class_of(model_runner, RUNNER_HOOKS)


def _inside(opener: Callable[[str, int], AbstractContextManager[Task]]) -> Callable[[Call], Around]:
    def reader(call: Call) -> Around:
        if known := _workers.get(call.instance):
            with opener(*known.steps.where) as task:
                yield
                task.error = call.error

    return reader


def _initialize_cache(call: Call) -> Around:
    """This also warms up. Most workers do the allocation in a method of its own, which makes a truer span."""
    if known := _workers.get(call.instance):
        known.blocks = call["num_gpu_blocks"]
        if not hasattr(type(call.instance), "_init_cache_engine"):
            yield from _allocate_cache(call)


def _allocate_cache(call: Call) -> Around:
    if known := _workers.get(call.instance):
        with startup.task(span.KV_CACHE_INIT, *known.steps.where) as task:
            yield
            task.error = call.error
            task.attributes |= {attr.KV_BLOCKS: known.blocks, attr.KV_BLOCK_SIZE: known.block_size}
            if call.error is None and known.blocks:
                _note_tensors(task, known, list(layout.tensors_in(getattr(call.instance, "kv_cache", None))))


def _note_tensors(task: Task, known: _Worker, tensors: list[Any]) -> None:
    if not tensors:
        return
    size = sum(each.numel() * each.element_size() for each in tensors)
    described = layout.tensor_shapes(tensors)
    warmup.note_layout(task, warmup.Layout(known.blocks, known.block_size, 1, size, described, "tensors"))
    # Pipeline stages may have unequal numbers of layers, and no process sees them all.
    if known.parallel_config.pipeline_parallel_size == 1:
        block_bytes = size // known.blocks * known.parallel_config.tensor_parallel_size
        launch.describe(BlockSized(known.steps.engine, block_bytes))


def _execute(call: Call) -> Around:
    """Only a driver is given the batch. The other ranks wait for theirs inside this call, so it is not timed."""
    if (known := _workers.get(call.instance)) is None:
        return
    request = call.first if call.args or call.kwargs else None
    if request is None:
        startup.serving()
    elif batch := request.seq_group_metadata_list:
        # The later passes of multi-step scheduling, and a retry without a bad request, are the same step.
        if request.is_first_multi_step and batch is not known.last_batch:
            known.last_batch = batch
            known.steps.begin()
        yield from known.steps.during(call)


WORKER_HOOKS = [
    Hook("vllm.v0.worker.device", "init_device", _inside(partial(startup.task, span.DEVICE_INIT))),
    Hook("vllm.v0.worker.load_model", "load_model", _inside(partial(startup.task, span.MODEL_LOAD))),
    Hook("vllm.v0.worker.profile", "determine_num_available_blocks", _inside(partial(warmup.phase, "profile"))),
    Hook("vllm.v0.worker.cache", "initialize_cache", _initialize_cache, ("num_gpu_blocks",)),
    Hook("vllm.v0.worker.kv_cache", "_init_cache_engine", _allocate_cache, optional=True),
    Hook("vllm.v0.worker.warmup", "_warm_up_model", _inside(partial(startup.task, span.WARMUP)), optional=True),
    Hook("vllm.v0.worker.execute", "execute_model", _execute),
]
HOOKS = [Hook("vllm.v0.worker.init", "vllm.worker.worker_base:WorkerWrapperBase.init_worker", _build), *_CAPTURE_HOOKS]
