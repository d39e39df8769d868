"""Tiny randomly initialised transformers models, and what lets the engine's GPU paths run on a CPU."""

from contextlib import ExitStack, contextmanager
from unittest.mock import MagicMock, patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import input_outputs

torch.set_num_threads(1)
VOCABULARY = 64


def tiny_model(kind="llama", layers=2, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(
        kind, num_hidden_layers=layers, head_dim=8, initializer_range=0.5, **sizes, **tokens, **more
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()


def prompts(count, length, common=0):
    drawn = torch.randint(2, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(1)).tolist()
    return [drawn[0][:common] + each[common:] for each in drawn]


def batching(**settings):
    usual = {"page_size": 8, "num_blocks": 12, "max_batch_tokens": 64, "safety_margin": 0.0}
    return ContinuousBatchingConfig(**usual | settings, auto_switch_to_flash=False)


def greedy(tokens, **settings):
    return GenerationConfig(**{"max_new_tokens": tokens, "do_sample": False, "eos_token_id": -1} | settings)


def gibibytes(blocks, block_bytes=2048):
    return blocks * block_bytes / 2**30


def unpinned():
    """Pinned memory needs a GPU's driver. The engine's own swap then runs, from host to host."""
    empty = torch.empty
    return patch("torch.empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))


@contextmanager
def stand_in_streams():
    """A stand-in: streams and events that do nothing, so that asynchronous batching keeps its order of calls."""
    ios, package = input_outputs.ContinuousBatchingAsyncIOs, input_outputs.__package__
    with ExitStack() as stack:
        stack.enter_context(patch.object(ios, "_supported_device_types", ("cpu",)))
        stack.enter_context(patch.object(input_outputs, "create_device_stream", lambda device: MagicMock()))
        stack.enter_context(patch("torch.Event", lambda *_, **__: MagicMock()))
        for module in "input_outputs", "model_runner", "offloading_manager", "continuous_api":
            stack.enter_context(patch(f"{package}.{module}.stream_context", lambda stream: ExitStack()))
        yield
