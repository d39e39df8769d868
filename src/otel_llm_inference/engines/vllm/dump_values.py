"""What the input dump keeps of vLLM's configuration and of a request."""

import hashlib
import os
from operator import attrgetter
from typing import Any

from otel_llm_inference.capture.input_dump import fields, own_trace, plain
from otel_llm_inference.dump.format import Record
from otel_llm_inference.redaction import redacted_name

TRACE_HEADER = "otel-llm-inference-trace-id"

# Listed by name, because other parts of the configuration hold tokens and addresses.
_SETTINGS = {
    "model_config": "dtype seed max_model_len quantization enforce_eager revision skip_tokenizer_init max_logprobs "
    "logprobs_mode disable_sliding_window trust_remote_code",
    "cache_config": "block_size enable_prefix_caching gpu_memory_utilization kv_cache_memory_bytes kv_offloading_size",
    "scheduler_config": "max_num_seqs max_num_batched_tokens max_num_scheduled_tokens enable_chunked_prefill "
    "long_prefill_token_threshold async_scheduling async_scheduling_depth watermark scheduler_reserve_full_isl "
    "disable_hybrid_kv_cache_manager",
    "parallel_config": "tensor_parallel_size pipeline_parallel_size enable_expert_parallel "
    "distributed_executor_backend",
    "load_config": "load_format",
}
_UNRECORDED = "additional_config", "kv_transfer_config", "lora_config", "watermark_config"
SAMPLING = (
    "temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty max_tokens min_tokens "
    "ignore_eos stop stop_token_ids logprobs prompt_logprobs logit_bias allowed_token_ids bad_words "
    "skip_reading_prefix_cache thinking_token_budget"
)
_SAMPLING_NAMES = SAMPLING.split()
# For the extension, which copies a request's sampling parameters if it has none of the extras.
sampling_values = attrgetter(*_SAMPLING_NAMES)
extra_values = attrgetter(
    *("trace_headers", "prompt_embeds", "priority", "cache_salt", "pooling_params", "lora_request", "resumable"),
    *("mm_features", "sampling_params.extra_args", "sampling_params.structured_outputs"),
)
_GRAMMAR = "json regex choice grammar json_object structural_tag disable_any_whitespace whitespace_pattern"
# A cache salt is a secret, and all that matters here is which requests share one.
_SALT_KEY = os.urandom(16)


def settings(scheduler: Any) -> Record:
    config = scheduler.vllm_config
    found: Record = {}
    for part, names in _SETTINGS.items():
        found |= fields(getattr(config, part), names.split())
    found |= {
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": plain(config.cache_config.cache_dtype),
        "scheduling_policy": plain(config.scheduler_config.policy),
        "num_gpu_blocks_override": int(scheduler.kv_cache_config.num_blocks),
    }
    if config.speculative_config is not None:
        kept = "method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"
        found["speculative_config"] = speculative = fields(config.speculative_config, kept)
        if "model" in speculative:
            speculative["model"] = redacted_name(speculative["model"])
    return found


def unrecorded(config: Any) -> list[str]:
    names = [name for name in _UNRECORDED if getattr(config, name, None)]
    names += [name for name in ("hf_overrides", "logits_processors") if getattr(config.model_config, name, None)]
    return names + ["data_parallel_size"] * (config.parallel_config.data_parallel_size > 1)


def request(instance: str, live: Any) -> Record:
    sampling = fields(live.sampling_params, _SAMPLING_NAMES)
    if (grammar := getattr(live.sampling_params, "structured_outputs", None)) is not None:
        sampling["structured_outputs"] = fields(grammar, _GRAMMAR.split())
    callers, prompt = (getattr(live, "trace_headers", None) or {}).get(TRACE_HEADER), live.prompt_token_ids
    return {
        "id": live.request_id,
        "trace_id": callers or own_trace(instance, live.request_id),
        "prompt": None if prompt is None else prompt.tolist() if hasattr(prompt, "tolist") else list(map(int, prompt)),
        "sampling": sampling,
        "extras": _extras(live),
    }


def _extras(live: Any) -> Record:
    extras = fields(live, ["prompt_embeds"])
    if live.priority:
        extras["priority"] = int(live.priority)
    if live.cache_salt:
        extras["cache_salt"] = hashlib.blake2b(ascii(live.cache_salt).encode(), key=_SALT_KEY).hexdigest()[:16]
    if live.pooling_params is not None:
        extras["pooling"] = fields(live.pooling_params, ("task", "dimensions"))
    if live.lora_request is not None:
        extras["lora"] = redacted_name(str(live.lora_request.lora_name))
    if getattr(live, "resumable", False):
        extras["streaming_input"] = True
    if extra_args := getattr(live.sampling_params, "extra_args", None):
        extras["extra_args"] = list(map(str, extra_args))  # names alone: the values may be other hosts' addresses
    if features := getattr(live, "mm_features", None):
        extras["multimodal"] = [
            {
                **fields(feature, ["modality"]),
                **fields(feature.mm_position, ("offset", "length")),
                "tensors": {str(name): plain(field.data) for name, field in (feature.data or {}).items()},
            }
            for feature in features
        ]
    return extras
