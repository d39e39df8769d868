"""Advice names only flags that vLLM's parser takes, and fits the settings that vLLM resolves from them."""

from dataclasses import fields
from types import SimpleNamespace

import pytest
from vllm import envs
from vllm.config import CacheConfig, CompilationConfig, SchedulerConfig, VllmConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from otel_llm_inference.engines.vllm import configuration
from otel_llm_inference.report.analysis import flags
from otel_llm_inference.report.analysis.findings import prefixes
from otel_llm_inference.report.analysis.tuning.settings import as_flags
from otel_llm_inference.report.model.recorded import Engine, Recorded
from otel_llm_inference.tuning.replay import MODELLED
from support import advised_flags


@pytest.fixture(scope="module")
def parser():
    """That of `vllm serve`, which has the engine's flags and the API server's."""
    return make_arg_parser(FlexibleArgumentParser())


def flags_with(**configs):
    settings = configuration.settings_of(SimpleNamespace(**{"cache_config": CacheConfig()} | configs))
    recorded = Recorded()
    recorded.engines[0, 0] = Engine("vllm", "model", settings=tuple(f"{k}={v}" for k, v in settings.items()))
    return flags.Flags(recorded)


def test_every_flag_and_variable_that_we_name_is_vllms(parser):
    named = [each.partition(".") for each in advised_flags.of_vllm_anywhere()]
    assert {flag for flag, _, _ in named} - parser._option_string_actions.keys() == set()
    assert {field for _, _, field in named if field} - {each.name for each in fields(CompilationConfig)} == set()
    assert advised_flags.variables_of_vllm() - envs.environment_variables.keys() == set()


@pytest.mark.parametrize("name", MODELLED["vllm"])
def test_the_flags_that_tune_prints_set_what_it_replayed(parser, name):
    default = parser.get_default(name)
    is_switch = name.startswith("enable_") or name == "async_scheduling"
    for value in (True, False) if is_switch else ("priority",) if default == "fcfs" else (192,):
        assert getattr(parser.parse_args(as_flags({name: value}).split()), name) == value


def test_a_dotted_flag_reaches_its_field(parser):
    given = parser.parse_args([flags.FLAGS["vllm"]["full batch"], "1024"])
    assert given.compilation_config.max_decode_cudagraph_capture_requests == 1024


def test_a_stock_engine_on_a_gpu_is_not_told_to_take_more_memory():
    stock = CacheConfig(enable_extensible_kv_cache=True)  # as vLLM resolves it on CUDA and ROCm
    assert stock.gpu_memory_utilization is None
    advice = flags_with(cache_config=stock).more_cache()
    assert "more memory" not in advice
    assert f"now {stock.resolved_gpu_memory_utilization}" in advice
    assert "--kv-cache-dtype" in advice


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"enable_extensible_kv_cache": False}, f"utilization, now {CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION})"),
        ({"gpu_memory_utilization": 0.5}, "more memory (--gpu-memory-utilization, now 0.5)"),
        ({"kv_cache_memory_bytes": 1024}, "more memory (--kv-cache-memory-bytes, now 1024)"),
        ({"kv_cache_memory_bytes": 1024, "num_gpu_blocks_override": 9}, "(--num-gpu-blocks-override, now 9)"),
        ({"enable_extensible_kv_cache": True, "cache_dtype": "fp8"}, "(--tensor-parallel-size)"),
    ],
)
def test_the_setting_that_bounds_the_pool_is_the_one_named(settings, named):
    assert flags_with(cache_config=CacheConfig(**settings)).more_cache().endswith(named)


def test_the_offload_size_can_be_given_to_its_flag_as_it_is(parser):
    wanted = 200 << 20
    number, unit = prefixes.in_gib(wanted).split()
    given = parser.parse_args([flags.FLAGS["vllm"]["offload"], number])
    config = SimpleNamespace(cache_config=CacheConfig(kv_offloading_size=given.kv_offloading_size))
    config.kv_transfer_config = None
    VllmConfig._post_init_kv_transfer_config(config)
    assert wanted <= config.kv_transfer_config.kv_connector_extra_config["cpu_bytes_to_use"] < wanted + (1 << 30) / 10
    assert unit in flags_with().offload()


def test_offload_is_not_advised_where_its_flag_would_replace_a_connector():
    assert flags_with(kv_transfer_config=SimpleNamespace(kv_connector="NixlConnector")).offload() == ""


def test_the_limit_that_holds_the_scheduler_back_is_the_one_named():
    def scheduling(**settings):
        return flags_with(scheduler_config=SchedulerConfig(max_model_len=64, is_encoder_decoder=False, **settings))

    assert scheduling(max_num_seqs=64).slots() == " (--max-num-seqs, now 64)"
    assert scheduling(max_num_seqs=64, max_num_active_seqs=8).slots() == " (--max-num-active-seqs, now 8)"
    assert scheduling(max_num_scheduled_tokens=256).budget() == " (--max-num-scheduled-tokens, now 256)"
    assert "--enable-chunked-prefill" in scheduling(enable_chunked_prefill=False).chunk()
    assert scheduling().chunk() == " (--long-prefill-token-threshold)"
