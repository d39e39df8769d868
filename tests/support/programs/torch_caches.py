"""Compiles through Inductor's cache, and saves or loads a function compiled ahead of time."""

import json
import os
import sys

import torch
from torch._dynamo.utils import counters


def product(left, right):
    return left @ right


def saved(left, right):
    return right @ left


inputs = torch.ones(2, 2), torch.ones(2, 2)
outputs = [torch.compile(product)(*inputs).tolist()]
hits = counters["aot_autograd"]["autograd_cache_hit"]
if not os.path.exists(sys.argv[1]):
    torch.compile(saved, fullgraph=True).aot_compile((inputs, {})).save_compiled_function(sys.argv[1])
with open(sys.argv[1], "rb") as file:
    outputs.append(torch.compiler.load_compiled_function(file)(*inputs).tolist())
print("RESULT", json.dumps({"outputs": outputs, "hits": hits}))
