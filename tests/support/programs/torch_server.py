"""A plain torch server: compiled modules called alone, nested, in place and from threads."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.utils import counters

from otel_llm_inference import warmup, warmup_phase


class Leaf(torch.nn.Module):
    def forward(self, batch):
        return batch.sin()


class Breaking(torch.nn.Module):
    def forward(self, batch):
        return batch.cos() if batch.sum() > 0 else batch


class InPlace(torch.nn.Module):
    def forward(self, batch):
        return batch.exp()


class Whole(torch.nn.Sequential):
    pass


class Broken(torch.nn.Sequential):
    pass


def compiled(module, **options):
    return torch.compile(module, backend="eager", dynamic=False, **options)


in_place = InPlace()
in_place.compile(backend="eager", fullgraph=True)
whole = compiled(Whole(compiled(Leaf()), in_place), fullgraph=True)
broken = compiled(Broken(Leaf(), compiled(Breaking()), Leaf()))
outputs = [module(torch.ones(3, 2)).sum().item() for module in (in_place, whole, broken, broken)]

leaf = compiled(Leaf(), fullgraph=True)
with warmup(), warmup_phase("decode", batch_size=2):
    leaf(torch.ones(2, 5))
leaf(torch.ones(7, 5))
with ThreadPoolExecutor(4) as threads:
    outputs += [result.sum().item() for result in threads.map(leaf, [torch.ones(2, 5)] * 40)]
print("RESULT", json.dumps({"outputs": outputs, **{group: dict(counters[group]) for group in ("frames", "stats")}}))
