"""RTP-LLM, as far as its Python side shows it. Its scheduler and allocator are C++, so rows stand for requests."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.capture import input_dump, startup
from otel_llm_inference.capture.input_dump import InputDump
from otel_llm_inference.capture.place import Place
from otel_llm_inference.capture.worker import compiles, shapes, warmup
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.journal.events import BlocksChanged, EngineSeen, StepCompleted, StepScheduled
from otel_llm_inference.log import logger
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import span

_MAX_VALUES = 1 << 18  # a larger tensor is dumped by shape and dtype


class _Engine:
    """A process's target model and its draft models."""

    def __init__(self, model: Any) -> None:
        self.key = os.urandom(8).hex()
        self.rank = int(model.parallelism_config.world_rank)
        self.leads = model.parallelism_config.tp_rank == 0  # every rank of a group is given the same batch
        name = str(model.config.model_name or model.config.model_type)
        version = str(import_module("rtp_llm.release_version").RELEASE_VERSION)
        launch.describe(EngineSeen(self.key, self.key, "rtp-llm", version, name))
        compiles.home = Place(self.key, self.rank)
        self.steps = WorkerSteps(self.key, self.rank)
        self.is_in_forward = self.is_capturing = False
        self.blocks: list[int] = []
        self.epoch = launch.epoch()
        self.dump = InputDump("rtp-llm", version, name, self.rank, "tensors", {}, ()) if input_dump.is_on() else None


_engines: WeakKeyDictionary[Any, _Engine] = WeakKeyDictionary()  # by model


def _build(call: Call) -> Around:
    """The C++ side takes its bound methods later, so they are the hooked ones."""
    yield
    if call.error is None:
        _engines[call.instance] = next(iter(_engines.values()), None) or _Engine(call.instance)
        patcher.apply_to_class_of(call.instance, MODEL_HOOKS)


def _is_draft(model: Any) -> bool:
    return bool(getattr(model.config, "is_mtp", False))


def _initialize(call: Call) -> Around:
    engine, kv_cache = _engines.get(call.instance), call.first.kv_cache
    if engine is None or kv_cache is None or getattr(call.instance, "kv_cache", None) is not None:
        return  # with CUDA graphs it is called twice
    with startup.task(span.KV_CACHE_INIT, engine.key, engine.rank) as task:
        yield
        task.error = call.error
        groups = [each for layer in range(kv_cache.layer_count) for each in kv_cache.get_layer_cache_groups(layer)]
        if groups:
            warmup.note_layout(task, _layout(kv_cache, groups))


def _layout(kv_cache: Any, groups: Sequence[Any]) -> warmup.Layout:
    tensors = [each for group in groups for each in (group.kv_cache_base, group.kv_scale_base) if _is_given(each)]
    # A layer's view counts the kernel's blocks, of which the allocator's may hold several.
    first, block_size = groups[0], kv_cache.get_seq_size_per_block(groups[0].tag)
    blocks = first.kv_cache_base.shape[0] * first.seq_size_per_block // block_size
    size = sum({each.data_ptr(): each.nbytes for each in tensors}.values())  # groups may share memory
    described = [shapes.describe(each.shape, each.dtype) for each in tensors]
    return warmup.Layout(blocks, block_size, len(kv_cache.group_tags), size, described, "tensors")


@cache
def _warn_of_graphs() -> None:
    logger.warning("RTP-LLM replays CUDA graphs without Python, so those steps are neither counted nor dumped.")


def _prepare(call: Call) -> None:
    """Every forward call, but for micro-batches, comes after one of these."""
    if (engine := _engines.get(call.instance)) and not engine.is_in_forward:
        engine.is_capturing = bool(call.get("is_cuda_graph"))
        if engine.is_capturing:
            _warn_of_graphs()


def _forward(call: Call) -> Around:
    if (engine := _engines.get(call.instance)) and not engine.is_capturing:
        yield from _step(call, engine, [call.first])


def _forward_micro_batches(call: Call) -> Around:
    if engine := _engines.get(call.instance):
        yield from _step(call, engine, call.first)


def _step(call: Call, engine: _Engine, batches: Sequence[Any]) -> Around:
    if engine.is_in_forward:  # one model hands the batch to another
        return
    is_draft = _is_draft(call.instance)
    if not is_draft:
        engine.steps.begin()
        if engine.leads:
            _report_batch(engine, batches)
    if engine.dump is not None:
        with engine.dump:
            engine.dump.restate_after_loss(list)
            for inputs in batches:
                _dump(engine.dump, engine.steps.step, "draft" if is_draft else "target", inputs)
    engine.is_in_forward = True
    try:
        yield from [None] if is_draft else engine.steps.during(call)
    finally:
        engine.is_in_forward = False
    if engine.leads and not is_draft and call.error is None:
        launch.record(StepCompleted(engine.key, engine.steps.step, None))
    if engine.dump is not None and call.error is not None:
        engine.dump.failed(engine.steps.step, call.error)


def _by_group(inputs: Any) -> Mapping[str, Any]:
    attention = inputs.attention_inputs
    return attention if isinstance(attention, Mapping) else {"default": attention}


def _attention(inputs: Any) -> Any:
    """The groups differ in their block tables alone."""
    return next(iter(_by_group(inputs).values()))


def _phase(attention: Any) -> str:
    return "verify" if attention.is_target_verify else "prefill" if attention.is_prefill else "decode"


def _is_given(tensor: Any) -> bool:
    return tensor is not None and tensor.numel() > 0


def _blocks_by_row(inputs: Any) -> list[int]:
    """Tables are padded with the reserved block 0, and a hole in one is -1."""
    tables = [attention.kv_cache_block_id for attention in _by_group(inputs).values()]
    if not all(_is_given(table) and table.is_cpu for table in tables):
        return []
    counts: Any = sum((table.numpy() > 0).sum(axis=-1) for table in tables)
    return list(counts.tolist())


def _report_batch(engine: _Engine, batches: Sequence[Any]) -> None:
    size = sum(_attention(inputs).input_lengths.shape[0] for inputs in batches)
    tokens = sum(inputs.input_ids.numel() for inputs in batches)
    prefill = sum(inputs.input_ids.numel() for inputs in batches if _phase(_attention(inputs)) == "prefill")
    launch.record(StepScheduled(engine.key, engine.steps.step, size, (), (), prefill, tokens - prefill))
    blocks = [count for inputs in batches for count in _blocks_by_row(inputs)]
    if blocks != engine.blocks or engine.epoch != launch.epoch():
        emptied = [0] * (len(engine.blocks) - len(blocks))
        launch.record(
            BlocksChanged(engine.key, counts={f"row-{at}": (held, 0, 0) for at, held in enumerate(blocks + emptied)})
        )
        engine.blocks, engine.epoch = blocks, launch.epoch()


def _copy(tensor: Any) -> Any:
    is_at_hand = tensor.is_cpu and not tensor.is_floating_point() and tensor.numel() <= _MAX_VALUES
    return tensor.tolist() if is_at_hand else input_dump.plain(tensor)


def _dump(dump: InputDump, step: int, role: str, inputs: Any) -> None:
    attention = _attention(inputs)
    tensors = {name: getattr(inputs, name) for name in ("input_ids", "combo_position_ids", "input_hiddens")}
    tensors |= {name: getattr(attention, name) for name in ("input_lengths", "prefix_lengths", "sequence_lengths")}
    for tag, group in _by_group(inputs).items():
        tensors |= {f"{name}.{tag}": getattr(group, name) for name in ("kv_cache_block_id", "kv_cache_kernel_block_id")}
    copies = {name: _copy(tensor) for name, tensor in tensors.items() if _is_given(tensor)}
    dump.write("forward", step=step, role=role, phase=_phase(attention), tensors=copies)


MODEL_HOOKS = [
    Hook("rtp_llm.kv_cache", "initialize", _initialize),
    Hook("rtp_llm.prepare", "prepare_fmha_impl", _prepare, ("is_cuda_graph",)),
    Hook("rtp_llm.forward", "forward", _forward),
    Hook("rtp_llm.forward_propose", "forward_propose", _forward, optional=True),
    Hook("rtp_llm.forward_commit", "forward_commit", _forward, optional=True),
    Hook("rtp_llm.forward_micro_batch", "forward_micro_batch", _forward_micro_batches, optional=True),
]
HOOKS = [Hook("rtp_llm.model", "rtp_llm.models_py.model_desc.module_base:GptModelBase.__init__", _build)]
