"""Builds vLLM's real scheduler for a case, as its engine core does."""

from functools import cache

from rig_engine import ARGUMENTS
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from engines.vllm.cases import MAX_TOKENS

_LAYER_BYTES_A_TOKEN = 2 * 2 * 64 * 4
_FOREIGN = {"kv_connector": "ForeignConnector", "kv_connector_module_path": "engines.vllm.foreign_connector"}
_CONNECTORS = {
    "native": ({"kv_connector": "OffloadingConnector"}, {"offload_prompt_only": False}),
    "native in chunks": ({"kv_connector": "OffloadingConnector"}, {"blocks_per_chunk": 2}),
    "simple": ({"kv_connector": "SimpleCPUOffloadConnector"}, {}),
    "simple and lazy": ({"kv_connector": "SimpleCPUOffloadConnector"}, {"lazy_offload": True}),
    "foreign": (_FOREIGN | {"kv_load_failure_policy": "recompute"}, {}),
    "foreign and strict": (_FOREIGN | {"kv_load_failure_policy": "fail"}, {}),
}


@cache
def _core():
    """One for all cases, since a configuration takes far longer to make than a scheduler."""
    arguments = ARGUMENTS | {"max_model_len": MAX_TOKENS, "additional_config": {"windows": [None, None]}}
    config = EngineArgs(**arguments).create_engine_config()
    return EngineCore(config, Executor.get_class(config), False)


def _configure(config, case):
    groups = len(set(case.windows))
    config.additional_config.update(windows=case.windows, draft_tokens=case.draft_tokens)
    config.model_config.runner_type = "pooling" if case.pooling else "generate"
    config.cache_config.block_size = case.block_size
    config.cache_config.enable_prefix_caching = case.prefix_caching
    config.cache_config.prefix_cache_retention_interval = case.retention
    config.cache_config.prefix_match_unit = case.match_unit
    config.cache_config.num_gpu_blocks_override = (
        case.blocks or groups * (MAX_TOKENS // case.block_size + 2) + case.spare_blocks
    )
    config.model_config.max_model_len = case.longest
    config.scheduler_config.max_num_batched_tokens = case.token_budget
    config.scheduler_config.max_num_scheduled_tokens = case.token_budget
    config.scheduler_config.policy = case.policy
    config.scheduler_config.async_scheduling = case.steps_in_flight > 1
    config.kv_transfer_config = None
    if case.connector:
        chosen, options = _CONNECTORS[case.connector]
        host_bytes = case.host_blocks * case.block_size * _LAYER_BYTES_A_TOKEN * len(case.windows) // groups
        options = options | {"cpu_bytes_to_use": host_bytes}
        config.kv_transfer_config = KVTransferConfig(**chosen, kv_role="kv_both", kv_connector_extra_config=options)


def build(case):
    core = _core()
    config = core.vllm_config
    _configure(config, case)
    cache_config = core._initialize_kv_caches(config)
    block_size, hash_block_size = resolve_kv_cache_block_sizes(cache_config, config)
    scheduler = config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=cache_config,
        structured_output_manager=core.structured_output_manager,
        block_size=block_size,
        hash_block_size=hash_block_size,
    )
    # What a draft model's configuration comes to, in the scheduler.
    scheduler.num_spec_tokens = scheduler.num_lookahead_tokens = case.draft_tokens
    return scheduler
