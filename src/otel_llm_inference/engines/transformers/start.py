"""The parts of a start-up: the model, the cache, the host pool and each warm-up batch."""

from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.place import Task
from otel_llm_inference.capture.worker import shapes, warmup
from otel_llm_inference.engines.transformers import batch, session, tables
from otel_llm_inference.engines.transformers.session import Session
from otel_llm_inference.journal.events import BlockSized
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import Hot
from otel_llm_inference.schema import attr, span

_owners: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()  # by model runner


class WarmupSkipped(Exception):
    """Stands for a failure that the engine has only logged."""


def _load(call: Call) -> Around:
    if place.here() is place.NOWHERE:  # otherwise the model is part of some other engine
        yield from startup.note_prelude(span.MODEL_LOAD)


def _building() -> Session | None:
    """Not while the engine builds a throwaway cache, to measure how large the real one may be."""
    return session.running.get() if warmup.open_task() is None else None


def _size_cache(call: Call) -> Around:
    if own := session.running.get():
        with warmup.phase("profile", own.lane.key, own.rank) as task:
            yield
            task.error = call.error


def _allocate_cache(call: Call) -> Around:
    if own := _building():
        with startup.task(span.KV_CACHE_INIT, own.lane.key, own.rank) as task:
            yield
            task.error = call.error
            if call.error is None:
                cache, groups = call.instance, list(call.instance.cache_allocators.values())
                size, unit = cache.cache_tensor.nbytes, tables.block_bytes(cache)
                tensors = [shapes.describe(each.cache_tensor.shape, each.cache_tensor.dtype) for each in groups]
                tokens = min(each.tokens_per_page for each in groups)
                warmup.note_layout(task, warmup.Layout(size // unit, tokens, len(groups), size, tensors, "tensors"))
                launch.describe(BlockSized(own.lane.key, unit * own.ranks))


def _allocate_host_pool(call: Call) -> Around:
    if own := _building():
        with startup.task(span.SCHEDULER_INIT, own.lane.key, None) as task:
            yield
            task.error = call.error
            if call.error is None and call.instance._cpu_pool is None:
                task.attributes[attr.HOST_TIER_ABSENT] = "cpu_offload_space has no room for a block"
            elif call.error is None:
                blocks = call.instance._cpu_tensor.nbytes // tables.block_bytes(call.instance.cache)
                task.attributes |= {attr.HOST_TIER: "swap", attr.HOST_BLOCKS: blocks}


def _warm_up(call: Call) -> Around:
    if own := session.running.get():
        _owners[call.instance] = own
    if own and call.instance.pad_inputs:  # with no compile or graphs it does nothing
        with startup.task(span.WARMUP, own.lane.key, own.rank) as task:
            yield
            task.error = call.error or task.error


def _warm_one_batch(call: Call) -> Around:
    if own := session.running.get():
        if whole := warmup.open_task():
            yield from _warm_batch(call, own, whole)
    elif own := _owners.get(call.instance):  # the program adds a size of its own, after the manager's warm-up
        with own.at_work(), startup.task(span.WARMUP, own.lane.key, own.rank) as task:
            yield from _warm_batch(call, own, task)


def _warm_batch(call: Call, own: Session, whole: Task) -> Around:
    runner, tokens, is_decode = call.instance, call["num_q_tokens"], call["max_kv_read"] is None
    by_table = is_decode and runner.cache.max_blocks_per_request > 0
    buckets = own.lane.buckets[batch.family(by_table)]
    phase, size = ("decode", tokens) if is_decode else ("prefill", 1)
    with buckets.warming((tokens, call["max_kv_read"] or 0), phase, size, tokens) as task:
        yield
        task.error = call.error or task.error
        if task.error is None and not call.result:
            task.error = WarmupSkipped("the engine could not run this batch, and its log says why")
        if task.error is None:
            buckets.warming_instead(batch.bucket(batch.host_side(runner.inputs_and_outputs)))
        whole.error = whole.error or task.error


def _compute(runner: Any, model: Any) -> Task | None:
    # Every step comes here, and one outside any task is spared the calls.
    return place.current.get().task and warmup.open_task()


def _computed(task: Task, runner: Any, model: Any, result: Any, error: BaseException | None) -> None:
    """The engine's warm-up catches what this raises."""
    task.error = error


_PACKAGE = "transformers.generation.continuous_batching"
_RUNNER = f"{_PACKAGE}.model_runner:ModelRunner"
HOOKS = [
    Hook("transformers.load", "transformers.modeling_utils:PreTrainedModel.from_pretrained", _load),
    Hook(
        "transformers.batching.profile",
        f"{_PACKAGE}.continuous_api:ContinuousBatchingManager._run_probe_and_infer_num_sectors",
        _size_cache,
        optional=True,
    ),
    Hook("transformers.batching.cache", f"{_PACKAGE}.cache:PagedAttentionCache.__init__", _allocate_cache),
    Hook(
        "transformers.batching.host_pool",
        f"{_PACKAGE}.offloading_manager:OffloadingManager.__init__",
        _allocate_host_pool,
    ),
    Hook("transformers.batching.warmup", f"{_RUNNER}.warmup", _warm_up),
    Hook("transformers.batching.phase", f"{_RUNNER}.run_one_warmup", _warm_one_batch, ("num_q_tokens", "max_kv_read")),
    Hook("transformers.batching.compute", f"{_RUNNER}.compute_batch", Hot(_compute, _computed)),
]
