"""What a replay takes from a dump. A dump may be a stranger's, so all else is left out, and said to be."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from otel_llm_inference.dump.replay.plan import CannotReplay

_Check = Callable[[Any], bool]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def _number(value: Any) -> bool:
    return type(value) in (int, bool) or (type(value) is float and math.isfinite(value))


def _numbers(names: str) -> dict[str, _Check]:
    return dict.fromkeys(names.split(), _number)


def _one_of(words: str) -> _Check:
    return lambda value: value in words.split()


def _word(value: Any) -> bool:
    """With no dot, colon or slash, it can name no class, file or repository."""
    return type(value) is str and re.fullmatch(r"\w[\w-]{0,63}", value, re.ASCII) is not None


def _list_of(check: _Check) -> _Check:
    return lambda value: type(value) is list and all(map(check, value))


def _ranks(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 16  # each is a process


_DTYPE = _one_of("float16 bfloat16 float32 float64")
_GRAMMAR = {"json", "regex", "choice", "grammar", "json_object", "structural_tag"}
SETTINGS: dict[str, dict[str, _Check]] = {
    "vllm": {
        **_numbers(
            "seed max_model_len enforce_eager skip_tokenizer_init max_logprobs disable_sliding_window block_size "
            "enable_prefix_caching gpu_memory_utilization kv_cache_memory_bytes kv_offloading_size max_num_seqs "
            "max_num_batched_tokens max_num_scheduled_tokens enable_chunked_prefill long_prefill_token_threshold "
            "async_scheduling async_scheduling_depth watermark scheduler_reserve_full_isl enable_expert_parallel "
            "disable_hybrid_kv_cache_manager num_gpu_blocks_override"
        ),
        **dict.fromkeys(("quantization", "kv_cache_dtype", "logprobs_mode", "revision"), _word),
        **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size"), _ranks),
        "dtype": _DTYPE,
        "scheduling_policy": _one_of("fcfs priority"),
        "distributed_executor_backend": _one_of("uni mp"),
        "load_format": _one_of("auto safetensors dummy"),
    },
    "transformers": {
        **_numbers(
            "page_size num_blocks num_sectors max_batch_tokens max_requests_per_batch max_blocks_per_request "
            "allow_block_sharing q_padding_interval_size kv_padding_interval_size default_compile_level safety_margin "
            "return_logprobs seed cpu_offload_space per_request_processors do_sample temperature top_k top_p min_p "
            "repetition_penalty num_return_sequences"
        ),
        "use_cuda_graph": lambda value: _number(value) or _list_of(_number)(value),
        "dtype": _DTYPE,
        "device": _one_of("cpu cuda xpu mps"),
        "scheduler_type": _word,
        "attn_implementation": _one_of("eager sdpa flash_attention_2 flash_attention_3"),
    },
}
SAMPLING: dict[str, _Check] = {
    **_numbers(
        "temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty max_tokens "
        "min_tokens ignore_eos logprobs prompt_logprobs skip_reading_prefix_cache thinking_token_budget do_sample"
    ),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), _list_of(_number)),
    "eos_token_id": lambda value: _number(value) or _list_of(_number)(value),
    "bad_words": _list_of(lambda value: type(value) is str),
    "logit_bias": lambda value: type(value) is dict and all(map(_number, value.values())),
    "structured_outputs": lambda value: (
        type(value) is dict and value.keys() <= _GRAMMAR | {"disable_any_whitespace", "whitespace_pattern"}
    ),
}


def only(allowed: Mapping[str, _Check], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in allowed and allowed[name](value)}


def _is_absent(path: Path) -> bool:
    """It raises if the path cannot be looked up, for which `Path.exists` gives False since Python 3.14."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False


def model(name: str) -> str:
    """A name makes an engine download files and load them, so the dump's may only pick what is here already.

    The child runs offline and reads only safetensors. A folder with code in it is refused as well.
    """
    advice = "Name the model with --model"
    try:
        if name.startswith("/") and (folder := Path(name)).is_dir():
            if folder.resolve() != folder:  # such as /proc/self/cwd, which would find what came with the dump
                raise CannotReplay(f"the dump's model, {name[:200]}, leads to another folder. {advice}")
            if any(folder.glob("*.py")):
                raise CannotReplay(f"the dump's model, {name[:200]}, has Python code in it. {advice} if you trust it")
            return name
        if _HUB_NAME.fullmatch(name) and _is_absent(Path(name)):
            return name
    except (OSError, ValueError):
        pass
    raise CannotReplay(f"the dump's model, {name[:200]!r}, is no absolute folder here and no Hub name. {advice}")
