"""Habana's fork of the V0 engine, and the Gaudi runner that vLLM itself had until 0.9.

The model is never hooked: it may be inside torch.compile, and a lazy graph compiles after it has returned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.capture.worker.buckets import Bucket
from otel_llm_inference.engines.vllm_plugins import hpu_shapes
from otel_llm_inference.engines.vllm_plugins.hpu_shapes import Padding, Tables
from otel_llm_inference.patching.hook import Around, Call, Hook


@dataclass
class _Batch:
    """Only the driver prepares one. Its padding rows come last."""

    rows: Sequence[Any]
    query_lengths: Sequence[int] = ()


_batches: WeakKeyDictionary[Any, _Batch] = WeakKeyDictionary()
_inputs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _bucket(is_prompt: bool, sizes: Sequence[int]) -> Bucket:
    """Earlier releases have two numbers. The second counts a prompt's tokens, or a decode's blocks."""
    if len(sizes) == 3:
        return tuple(sizes)
    return (sizes[0], sizes[1], 0) if is_prompt else (sizes[0], 1, sizes[1])


def _warm_up(call: Call) -> Around:
    yield
    runner = call.instance
    if call.error is None:
        holder = getattr(runner, "bucketing_manager", None) or getattr(runner, "bucketing_ctx", runner)
        prompts = map(partial(_bucket, True), getattr(holder, "prompt_buckets", ()))
        decodes = map(partial(_bucket, False), getattr(holder, "decode_buckets", ()))
        pool = runner.cache_config.num_gpu_blocks // runner.parallel_config.pipeline_parallel_size
        hpu_shapes.of(runner).warmed_up(runner, prompts, decodes, hpu_shapes.max_blocks(runner, pool))


def _scenario(call: Call) -> Around:
    is_prompt, sizes = call["is_prompt"], [call["batch_size"], call["seq_len"]]
    if (blocks := call.get("ctx")) is not None:
        sizes.append(blocks)
    return hpu_shapes.of(call.instance).warming(call, is_prompt, _bucket(is_prompt, sizes))


def _prompt_batch(call: Call) -> Around:
    yield
    if call.first and call.error is None:
        _batches[call.instance] = _Batch(call.first, call.result.query_lens)


def _decode_batch(call: Call) -> None:
    if call.first:
        _batches[call.instance] = _Batch(call.first)


def _execute(call: Call) -> Around:
    _inputs[call.instance] = call.first
    yield from hpu_shapes.forward(call)
    del _inputs[call.instance]
    _batches.pop(call.instance, None)


def _tables(groups: Sequence[Any]) -> Tables:
    return [table for group in groups for table in group.block_tables.values()]


def _padding(runner: Any, bucket: Bucket) -> Padding:
    batch, given = _batches.get(runner), _inputs.get(runner)
    if batch is None or given is None:
        return Padding(bucket[0], 0)
    # At first the runner was given the requests, and padded them itself.
    rows, is_list = batch.rows, isinstance(given, list)
    real = len(given) if is_list else len(rows) - (given.batch_size_padded - given.real_batch_size)
    if batch.query_lengths:
        return Padding(bucket[0], bucket[0] * bucket[1] - sum(batch.query_lengths[:real]))
    tokens = (len(rows) - real) * len(rows[-1].seq_data)
    return Padding(bucket[0], tokens, lambda: (_tables(rows[:real]), _tables(rows[real:])))


def _check(call: Call) -> Around:
    sizes = [call["batch_size"], call["seq_len"]]
    if (metadata := call.get("attn_metadata")) is None:
        is_prompt = call["is_prompt"]
    else:
        is_prompt, blocks = bool(metadata.is_prompt), metadata.block_list
        sizes = [sizes[0], sizes[1] if is_prompt else 1, 0 if blocks is None else blocks.numel()]
    bucket = _bucket(is_prompt, sizes)
    return hpu_shapes.of(call.instance).check(call, is_prompt, bucket, _padding(call.instance, bucket))


def _table(base: str, runner: str) -> list[Hook]:
    return [
        Hook("habana.warmup", f"{base}.warmup_model", _warm_up),
        Hook("habana.bucket", f"{base}.warmup_scenario", _scenario, ("batch_size", "seq_len", "is_prompt")),
        Hook("habana.prompt_batch", f"{base}._prepare_prompt", _prompt_batch),
        Hook("habana.decode_batch", f"{base}._prepare_decode", _decode_batch),
        Hook("habana.forward", f"{runner}.execute_model", _execute),
        Hook("habana.shape", f"{runner}._check_config", _check, ("batch_size", "seq_len", "warmup_mode")),
    ]


_HPU, _HABANA = "vllm.worker.hpu_model_runner:HPUModelRunner", "vllm.worker.habana_model_runner:HabanaModelRunner"
HOOKS = _table(f"{_HPU}Base", _HPU)
EARLY_HOOKS = _table(_HABANA, _HABANA)  # until 0.5


def hooks_for(module: Any) -> list[Hook]:
    return EARLY_HOOKS if module.__name__.endswith("habana_model_runner") else HOOKS
