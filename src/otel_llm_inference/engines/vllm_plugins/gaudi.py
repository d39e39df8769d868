"""The vllm-gaudi plugin. A step prepares all of its batches first, and then makes a forward call for each."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.capture.worker import warmup
from otel_llm_inference.engines.vllm_plugins import hpu_shapes
from otel_llm_inference.engines.vllm_plugins.hpu_shapes import Padding, Tables
from otel_llm_inference.patching.hook import Around, Call, Hook


@dataclass
class _Prepared:
    """The batches that the running step has prepared."""

    # By the id of a batch's attention metadata: each real request's tokens, and a decode's block tables.
    batches: dict[int, tuple[list[int], Tables | None]] = field(default_factory=dict)
    tables: Tables | None = None


_prepared: WeakKeyDictionary[Any, _Prepared] = WeakKeyDictionary()


def _of(runner: Any) -> _Prepared:
    return _prepared.get(runner) or _prepared.setdefault(runner, _Prepared())


def _warm_up(call: Call) -> Around:
    yield
    runner = call.instance
    if call.error is None and runner.enable_bucketing:
        manager = runner.bucketing_manager
        blocks = hpu_shapes.max_blocks(runner, manager.num_hpu_blocks)
        hpu_shapes.of(runner).warmed_up(runner, manager.prompt_buckets, manager.decode_buckets, blocks)


def _scenario(call: Call) -> Around:
    prompt = call["prompt_cfg"]
    return hpu_shapes.of(call.instance).warming(call, bool(prompt), tuple(prompt or call["decode_cfg"]))


def _sampler(call: Call) -> Around:
    return warmup.around(call, "sampler", None, None)


def _prefill_batch(call: Call) -> Around:
    yield
    if call.error is None:
        for metadata, lengths in zip(call.result.attn_metadata, call.result.prompt_lens, strict=True):
            _of(call.instance).batches[id(metadata)] = lengths, None


def _decode_batch(call: Call) -> Around:
    prepared = _of(call.instance)
    prepared.tables = None
    yield
    if call.error is None:
        lengths = call["num_scheduled_tokens"][: call["num_decodes"]]
        prepared.batches[id(call.result.attn_metadata)] = lengths, prepared.tables


def _block_tables(call: Call) -> None:
    prepared = _of(call.instance)
    if prepared.tables is None:  # later calls are for the part within a sliding window
        prepared.tables = call["block_tables"]


def _check(call: Call) -> Around:
    metadata, (rows, query, blocks) = call["attn_metadata"], map(call.__getitem__, _SHAPE)
    lengths, tables = _of(call.instance).batches.pop(id(metadata), ([], None))
    padding = Padding(rows, rows * query - sum(lengths) if lengths else 0)
    if tables is not None:
        width = max(lengths)  # each speculative token has a row of its own
        real = len(lengths) * width
        padding = Padding(rows // width, padding.tokens, lambda: (tables[:real], tables[real:]))
    return hpu_shapes.of(call.instance).check(call, bool(metadata.is_prompt), (rows, query, blocks), padding)


_RUNNER = "vllm_gaudi.v1.worker.hpu_model_runner:HPUModelRunner"
_SHAPE = ("batch_size", "seq_len", "num_blocks")
_DECODES = ("num_decodes", "num_scheduled_tokens")
HOOKS = [
    Hook("gaudi.warmup", f"{_RUNNER}.warmup_model", _warm_up),
    Hook("gaudi.bucket", f"{_RUNNER}._prepare_dummy_scenario", _scenario, ("prompt_cfg", "decode_cfg")),
    Hook("gaudi.sampler", f"{_RUNNER}.warmup_sampler", _sampler),
    Hook("gaudi.prefill_batch", f"{_RUNNER}._form_prefill_batch", _prefill_batch),
    Hook("gaudi.decode_batch", f"{_RUNNER}._create_decode_input_data", _decode_batch, _DECODES),
    Hook("gaudi.block_tables", f"{_RUNNER}.get_habana_paged_attn_buffers", _block_tables, ("block_tables",)),
    Hook("gaudi.forward", f"{_RUNNER}._execute_model_generic", hpu_shapes.forward),
    Hook("gaudi.shape", f"{_RUNNER}._check_config", _check, (*_SHAPE, "attn_metadata", "warmup_mode")),
]
