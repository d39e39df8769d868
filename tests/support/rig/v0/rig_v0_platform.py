"""A platform with no device for vLLM V0. Put this folder on PYTHONPATH."""

import sys

import torch
from vllm.platforms.interface import Platform, PlatformEnum

# vLLM's worker can do without this extension, but not with one that cannot find the CUDA driver.
sys.modules["vllm.cumem_allocator"] = None


class NoModel(torch.nn.Module):
    """Registered as a class, which spares vLLM a subprocess to inspect the real one."""

    def __init__(self, vllm_config, prefix=""): ...

    def forward(self, input_ids, positions): ...

    def compute_logits(self, hidden_states, sampling_metadata): ...


class RigPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm import ModelRegistry

        ModelRegistry.models.pop("LlamaForCausalLM")
        ModelRegistry.register_model("LlamaForCausalLM", NoModel)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "rig_v0_worker.RigWorker"

    @classmethod
    def get_attn_backend_cls(cls, *_):
        return "rig_v0_worker.Backend"

    @classmethod
    def is_async_output_supported(cls, enforce_eager):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False
