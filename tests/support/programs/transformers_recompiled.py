"""A compiled `forward` that is warmed with one kind of cache and then gets another, on the same five tokens."""

import gc
import inspect
import json
import sys
from pathlib import Path

import torch

import otel_llm_inference

sys.path.insert(0, str(Path(__file__).parents[1] / "rig"))
from rig_transformers import prompts, tiny_model

gc.freeze()
model, graphs = tiny_model(layers=1), []
function = inspect.unwrap(type(model).forward).__qualname__
model.forward = torch.compile(model.forward, backend=lambda graph, _: graphs.append(graph) or graph.forward)


def cache_of_a_call(kind):
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True}
    output = model.generate(torch.tensor(prompts(1, 5)), cache_implementation=kind, **options)
    return next(type(each).__name__ for each in output.values() if type(each).__name__.endswith("Cache"))


with otel_llm_inference.warmup():
    warmed = cache_of_a_call("dynamic")
graphs.clear()
sent = cache_of_a_call("static")
print("RESULT", json.dumps({"function": function, "warmed": warmed, "sent": sent, "late": len(graphs)}))
