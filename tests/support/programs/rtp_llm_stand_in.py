"""A stand-in for RTP-LLM's C++ side: it calls a model in the same order. The `meta` device stands for the GPU."""

import json
import os
import time
from types import SimpleNamespace as Plain

import torch
from rtp_llm.models_py.model_desc.module_base import GptModelBase


class Model(GptModelBase):
    def forward(self, inputs, fmha_impl=None):
        if inputs.input_ids.numel() == 3:
            raise FloatingPointError("no kernel")
        return inputs.input_ids.numel()

    def forward_micro_batch(self, inputs):
        return [self.forward(each) for each in inputs]


def build(is_mtp):
    model = Model(Plain(model_name="", model_type="qwen_3", is_mtp=is_mtp), Plain(world_rank=0, tp_rank=0))
    # Ten blocks of 32 tokens, which the kernel sees as twenty of 16.
    layers = [
        Plain(kv_cache_base=torch.zeros(20, 2, 1, 16, 8), kv_scale_base=None, seq_size_per_block=16, tag="default")
        for _ in range(1 if is_mtp else 2)
    ]
    cache = Plain(
        layer_count=len(layers),
        group_tags=["default"],
        get_layer_cache_groups=lambda layer: [layers[layer]],
        get_seq_size_per_block=lambda tag: 32,
    )
    for _ in range(2):
        model.initialize(Plain(kv_cache=cache))
    return model, model.forward


def batch(lengths, tables, decoded=(), **other_groups):
    def attention(rows):
        return Plain(
            is_prefill=not decoded,
            is_target_verify=False,
            input_lengths=torch.tensor(lengths),
            prefix_lengths=torch.zeros(0 if decoded else len(lengths), dtype=torch.int32),
            sequence_lengths=torch.tensor(decoded),
            kv_cache_block_id=torch.tensor(rows),
            kv_cache_kernel_block_id=None,
        )

    groups = {tag: attention(rows) for tag, rows in {"default": tables, **other_groups}.items()}
    return Plain(
        input_ids=torch.empty(len(decoded) or sum(lengths), dtype=torch.int32, device="meta"),
        input_hiddens=torch.empty(0),
        combo_position_ids=torch.empty(0),
        attention_inputs=groups if other_groups else groups["default"],
    )


def run(built, inputs, is_cuda_graph=False):
    model, forward = built
    result = forward(inputs, model.prepare_fmha_impl(inputs, is_cuda_graph))
    if hasattr(inputs.attention_inputs, "input_lengths"):
        inputs.attention_inputs.input_lengths.zero_()  # buffers are used again
    return result


target, draft = build(is_mtp=False), build(is_mtp=True)
results = [
    run(target, batch([1] * 8, [[0]] * 8, [1] * 8), is_cuda_graph=True),
    run(target, batch([40, 10], [[1, 2], [3, 0]])),
    run(draft, batch([40, 10], [[1, 2], [3, 0]])),
    target[0].forward_micro_batch([batch([40], [[1, 2]], [40]), batch([10], [[3]], [10])]),
]
try:
    run(target, batch([3], [[4]]))
except FloatingPointError as error:
    results.append(str(error))
results.append(run(target, batch([40, 10], [[1, 2], [3, 0]], [41, 11], window=[[-1, 5], [6, 0]])))
print("RESULT", json.dumps(results))
while not os.path.exists("go"):  # a row's series ends with its engine
    time.sleep(0.05)
