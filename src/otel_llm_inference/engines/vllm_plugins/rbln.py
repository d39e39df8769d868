"""The vllm-rbln plugin. Its backend is only ever called by Dynamo, so the torch adapter reports its compiles."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.worker import compiles, warmup
from otel_llm_inference.capture.worker.buckets import Buckets
from otel_llm_inference.engines.vllm.workers import layout
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr, span

_families: WeakKeyDictionary[Any, dict[str, Buckets]] = WeakKeyDictionary()


def _family(runner: Any, is_prefill: bool) -> Buckets:
    if runner not in _families:
        _families[runner] = {name: Buckets(name, ("batch", "query")) for name in ("prefill", "decode")}
    return _families[runner]["prefill" if is_prefill else "decode"]


def _warm_up(call: Call) -> Around:
    """No gap is looked for: the plugin makes its largest bucket the scheduler's limit."""
    yield
    runner, decode = call.instance, _family(call.instance, False)
    queries = {query for _, query in decode.warmed} or {1}  # speculative decoding has several
    _family(runner, True).declare([(1, runner.max_num_tokens)])
    decode.declare((batch, query) for batch in runner.bucketing_manager.decode_batch_buckets for query in queries)


def _warming(call: Call, is_prefill: bool, batch: int, query: int) -> Around:
    if warmup.open_task() is not None:
        family = _family(call.instance, is_prefill)
        with family.warming((batch, query), family.family, batch, batch * query) as task:
            yield
            task.error = call.error


def _chosen(runner: Any, is_prefill: bool, batch: int, query: int, tokens: int) -> None:
    if is_prefill:
        query = runner.max_num_tokens
    _family(runner, is_prefill).chosen((batch, query), batch, batch * query - tokens)


def _dummy_run(call: Call) -> Around:
    return _warming(call, call["is_prefill"], call["num_reqs"], call["num_tokens_per_req"])


def _padded(call: Call) -> Around:
    yield
    if call.error is None and (batch := call.result[0]) is not None:
        _chosen(call.instance, call.instance.is_prefill, batch.num_reqs_padded, batch.query_len, call["num_tokens"])


def _first_cache(call: Call) -> None:
    """The model may be compiled against a few blocks, and not those that vLLM asked for."""
    if (task := place.here().task) is not None and task.name == span.KV_CACHE_INIT:
        task.attributes[attr.KV_BLOCKS] = call["kv_cache_config"].num_blocks


def _resize_cache(call: Call) -> Around:
    with startup.task(span.KV_CACHE_INIT, compiles.home.engine, compiles.home.rank) as task:
        yield
        task.error = call.error
        resized = layout.describe(call.instance.model_runner.kv_cache_config, call["new_num_blocks"])
        if call.error is None:
            warmup.note_layout(task, layout.with_tensors(resized, call.instance))


def _warm_up_again(call: Call) -> Around:
    with startup.task(span.WARMUP, compiles.home.engine, compiles.home.rank) as task:
        yield
        task.error = call.error


def _dummy_requests(call: Call) -> Around:
    """0.10 tells its three kinds of warm-up batch apart only by what they claim to have computed."""
    output = call["sched_output"]
    batch, tokens = len(output.scheduled_new_reqs), output.total_num_scheduled_tokens
    computed = output.scheduled_new_reqs[0].num_computed_tokens
    if computed == 1:
        return warmup.around(call, "sampler", batch, tokens)
    return _warming(call, computed == 0, batch, tokens // batch)


def _inputs(call: Call) -> Around:
    yield
    if call.error is None:
        is_prefill, (query, batch) = call.instance.is_prefill_phase(), call.result[5:7]
        tokens = call["scheduler_output"].total_num_scheduled_tokens
        _chosen(call.instance, is_prefill, 1 if is_prefill else int(batch), int(query), tokens)


_RUNNER = "vllm_rbln.v1.worker.rbln_model_runner:RBLNModelRunner"
_SIZER = "vllm_rbln.v1.worker.dynamic_kv_sizer:DynamicKvSizer"
HOOKS = [
    Hook("rbln.warmup", f"{_RUNNER}.warmup_model", _warm_up),
    Hook("rbln.bucket", f"{_RUNNER}._dummy_run", _dummy_run, ("num_reqs", "num_tokens_per_req", "is_prefill")),
    Hook("rbln.padding", f"{_RUNNER}._determine_batch_execution_and_padding", _padded, ("num_tokens",)),
    Hook("rbln.kv_cache", f"{_RUNNER}.initialize_kv_cache", _first_cache, ("kv_cache_config",)),
    Hook("rbln.kv_resize", f"{_SIZER}.reallocate", _resize_cache, ("new_num_blocks",)),
    Hook("rbln.second_warmup", f"{_SIZER}.materialize", _warm_up_again),
]
EARLY_HOOKS = [  # 0.10
    Hook("rbln.warmup", f"{_RUNNER}.warm_up_model", _warm_up),
    Hook("rbln.bucket", f"{_RUNNER}._execute_dummy_requests", _dummy_requests, ("sched_output",)),
    Hook("rbln.padding", f"{_RUNNER}._prepare_inputs", _inputs, ("scheduler_output",)),
]


def hooks_for(package: Any) -> list[Hook]:
    is_recent = any(Path(folder, "compilation", "backends.py").exists() for folder in package.__path__)
    return HOOKS if is_recent else EARLY_HOOKS
