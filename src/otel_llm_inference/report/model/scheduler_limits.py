"""A recorded engine's settings as the limits of a replay's scheduler, and the features that a replay lacks."""

import re
from collections.abc import Sequence

from otel_llm_inference.report.model.recorded import Engine, Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Attributes, EngineKey
from otel_llm_inference.schema import attr, span
from otel_llm_inference.tuning.inputs import Limits

_SLOTS = {"vllm": "max_num_seqs", "sglang": "max_running_requests"}
_SGLANG_PREFILL_TOKENS = 16384  # the default of `max_prefill_tokens`
_DRAFTERS_WITHOUT_CACHE = "ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator"
_LAST = 1 << 63  # beyond any recorded priority
# Each changes the scheduler's rules, and is recorded only if it is in use.
_OTHER_RULES = (
    "long_prefill_token_threshold_adaptive",
    "prefill_schedule_interval",
    "cache_aware_admission_window",
    "async_scheduling_depth",
    "prefill_max_requests",
    "prefill_decode_interval",
    "enable_prefill_delayer",
    "enable_mixed_chunk",
)
_GRAPH_SIZE = re.compile(r"(tokens|batch)=(\d{1,9})$")


def unmodelled(recorded: Recorded, key: EngineKey) -> str | None:
    """A sentence on the first thing about the engine that a replay cannot stand for."""
    engine = recorded.engines[key]
    settings = _settings(engine)
    if engine.name not in _SLOTS:
        return f"A replay models the schedulers of vLLM V1 and SGLang, and not that of {engine.name}."
    if not (_count(settings, _SLOTS[engine.name]) and _budget(settings, engine.name)):
        return "The recording lacks the engine's settings, which vLLM V1 and SGLang send when they have started."
    if not (engine.layout and engine.block_size and _blocks(recorded, key) > 0):
        return "The recording lacks the size of the engine's KV cache."
    requests = [each for each in recorded.requests if each.engine == key]
    is_split = any(each.half for each in requests) or settings.text("kv_role") in ("kv_producer", "kv_consumer")
    is_hybrid = (engine.layout.attributes.integer(attr.KV_GROUPS) or 1) > 1 or any(
        each.engine == key and each.attributes.get(attr.KV_IS_HYBRID)
        for each in recorded.descriptions(span.SCHEDULER_INIT)
    )
    # vLLM's independent ranks each take themselves for the only one.
    ranks = _count(settings, "data_parallel_size") or _count(settings, "attn_dp_size")
    order = settings.get("schedule_policy", "fcfs")
    features = {
        "disaggregated prefill": is_split,
        "KV offloading": engine.host_blocks or settings.get("kv_offloading_size"),
        "a KV connector": settings.get("kv_connector"),
        "a KV cache with sliding windows or Mamba states": is_hybrid,
        "pipeline parallelism": _count(settings, "pipeline_parallel_size") > 1,
        "data-parallel ranks that step together": ranks > 1,
        **{f"{name}={settings[name]}": True for name in _OTHER_RULES if name in settings},
        f"schedule_policy={order}": order != "fcfs",
    }
    found = next((name for name, is_used in features.items() if is_used), None)
    return found and f"The engine ran with {found}, which a replay does not model."


def of(recorded: Recorded, key: EngineKey) -> Limits:
    """For an engine of which nothing is `unmodelled`."""
    engine = recorded.engines[key]
    settings, name = _settings(engine), engine.name
    slots = _count(settings, "max_num_active_seqs") or _count(settings, _SLOTS[name])
    sizes = name, slots, _budget(settings, name), _blocks(recorded, key), engine.block_size or 1
    if name == "sglang":
        # SGLang counts the token that every step gives among its draft tokens.
        width = _count(settings, "speculative_num_draft_tokens") if "speculative_algorithm" in settings else 0
        return Limits(
            *sizes,
            splits_prompts=_count(settings, "chunked_prefill_size") > 0,
            caches_prefixes=not settings.get("disable_radix_cache"),
            has_priorities=bool(settings.get("enable_priority_scheduling")),
            is_async=not settings.get("disable_overlap_schedule"),
            draft_tokens=max(0, width - 1),
            graphs=[each * max(1, width) for each in _graphs(recorded, key, "batch")],
            conservativeness=settings.number("schedule_conservativeness") or 1,
            prefill_graphs=_graphs(recorded, key, "tokens"),
        )
    return Limits(
        *sizes,
        chunk=_count(settings, "long_prefill_token_threshold"),
        splits_prompts=bool(settings.get("enable_chunked_prefill", True)),
        caches_prefixes=bool(settings.get("enable_prefix_caching", True)),
        has_priorities=settings.text("policy") == "priority",
        is_async=bool(settings.get("async_scheduling")),
        draft_tokens=_count(settings, "num_speculative_tokens"),
        graphs=_graphs(recorded, key, "tokens"),
        prefill_graphs=[] if (settings.text("cudagraph_mode") or "").endswith("DECODE_ONLY") else None,
        spare_blocks=int((settings.number("watermark") or 0) * (engine.device_blocks or 0)),
        reserves_prompts=bool(settings.get("scheduler_reserve_full_isl")),  # releases without the setting do not
        looks_ahead=settings.text("method") not in _DRAFTERS_WITHOUT_CACHE,
    )


def most_blocks(recorded: Recorded, key: EngineKey) -> int | None:
    """The pool that the engine would have had if no setting gave its size in blocks or tokens, if that is known."""
    engine = recorded.engines[key]
    settings, blocks = _settings(engine), _blocks(recorded, key)
    cap = _count(settings, "num_gpu_blocks_override") or _count(settings, "max_total_tokens") // (
        engine.block_size or 1
    )
    if not cap or (engine.device_blocks or 0) < cap:
        return blocks
    fits = []
    for each in recorded.descriptions(span.KV_CACHE_INIT):
        room, size, count = map(each.attributes.integer, (attr.KV_AVAILABLE_BYTES, attr.KV_BYTES, attr.KV_BLOCKS))
        if each.engine == key and room and size and count:
            fits.append(room * count // size - engine.reserved_blocks)
    return max(blocks, min(fits)) if fits else None


def priorities(engine: Engine, requests: Sequence[Request]) -> list[int]:
    """The lowest goes first, as in vLLM. SGLang takes the highest first by default, and those with none last."""
    if engine.name == "vllm" or all(each.priority is None for each in requests):
        return [each.priority or 0 for each in requests]
    sign = 1 if _settings(engine).get("schedule_low_priority_values_first") else -1
    return [_LAST if each.priority is None else sign * each.priority for each in requests]


def _settings(engine: Engine) -> Attributes:
    return Attributes({name: _typed(value) for name, _, value in (each.partition("=") for each in engine.settings)})


def _typed(value: str) -> bool | float | str:
    if number := re.fullmatch(r"-?\d{1,18}(\.\d+)?", value):
        return float(value) if number[1] else int(value)
    return {"True": True, "False": False}.get(value, value)


def _count(settings: Attributes, name: str) -> int:
    return max(0, settings.integer(name) or 0)


def _budget(settings: Attributes, engine: str) -> int:
    if engine == "sglang":
        most = _count(settings, "max_prefill_tokens") or _SGLANG_PREFILL_TOKENS
        return min(most, _count(settings, "chunked_prefill_size") or most)
    most = _count(settings, "max_num_batched_tokens")
    return min(most, _count(settings, "max_num_scheduled_tokens") or most)


def _blocks(recorded: Recorded, key: EngineKey) -> int:
    return (recorded.engines[key].device_blocks or 0) - recorded.engines[key].reserved_blocks


def _graphs(recorded: Recorded, key: EngineKey, dimension: str) -> list[int]:
    """The sizes of those CUDA graphs of the engine's main model whose shapes end with this dimension."""
    sizes: set[int] = set()
    for each in recorded.descriptions(span.COMPILE):
        known = each.attributes
        is_graph = known.text(attr.COMPILE_KIND) == "cuda_graph" and attr.ERROR_TYPE not in known
        if is_graph and each.engine == key and not (known.text(attr.COMPILE_BACKEND) or "").startswith("draft"):
            shapes = map(_GRAPH_SIZE.search, known.texts(attr.COMPILE_INPUTS))
            sizes.update(int(found[2]) for found in shapes if found and found[1] == dimension)
    return sorted(sizes - {0})
