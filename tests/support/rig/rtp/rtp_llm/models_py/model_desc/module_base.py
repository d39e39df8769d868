"""A stand-in for the base class of RTP-LLM's Python models."""

from torch import nn


class GptModelBase(nn.Module):
    def __init__(self, config, parallelism_config):
        super().__init__()
        self.config, self.parallelism_config, self.kv_cache = config, parallelism_config, None

    def initialize(self, init_resource):
        self.kv_cache = init_resource.kv_cache
        return True

    def prepare_fmha_impl(self, inputs, is_cuda_graph=False):
        return None
