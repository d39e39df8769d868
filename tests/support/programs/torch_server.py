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

# Not fullgraph: torch counts such a call's frames in a place that threads share, and raises if another has reset it.
leaf = compiled(Leaf())
with warmup(), warmup_phase("decode", batch_size=2):
    leaf(torch.ones(2, 5))
leaf(torch.ones(7, 5))
# The first call is made alone, as it moves its graph to the front of dynamo's cache. A lookup lets go of the GIL at
# each entry, so a thread that is looking during that move would pass the graph by and compile it again.
first, *others = [torch.ones(2, 5)] * 40
outputs.append(leaf(first).sum().item())
with ThreadPoolExecutor(4) as threads:
    outputs += [result.sum().item() for result in threads.map(leaf, others)]
print("RESULT", json.dumps({"outputs": outputs, **{group: dict(counters[group]) for group in ("frames", "stats")}}))
