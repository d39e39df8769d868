"""Pickles, copies and compares models whose classes are in `__main__`. With `load`, reads those pickles instead."""

import copy
import inspect
import json
import pickle
import sys
import weakref
from pathlib import Path

import cloudpickle
import dill
import torch
from transformers import GenerationMixin, LlamaConfig, LlamaForCausalLM

PROMPT = torch.tensor([[3, 4, 5]])
TOKENS = {"max_new_tokens": 3, "do_sample": False}


def load(folder):
    sys.modules["otel_llm_inference"] = sys.modules["wrapt"] = None  # so that importing either fails
    loaded = {path.name: dill.loads(path.read_bytes()) for path in Path(folder).glob("*.pickle")}
    print("RESULT", json.dumps({name: each(PROMPT, **TOKENS).tolist() for name, each in loaded.items()}))


if sys.argv[1:2] == ["load"]:
    sys.exit(load(sys.argv[2]))


class Own(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        return {"input_ids": input_ids, "use_cache": False}


class Heir(Own):
    pass


def facts(model):
    name, method = "prepare_inputs_for_generation", model.prepare_inputs_for_generation
    return {
        "same each time": [getattr(Own, name) is getattr(Own, name), Own.generate is Own.generate],
        "inherited": [getattr(Heir, name) is getattr(Own, name), Own.generate is GenerationMixin.generate],
        "attributes": [sorted(vars(Heir)), sorted(vars(Own)), sorted(vars(model))],
        "bound": [method == getattr(model, name), len({model.generate, model.generate})],
        "weak": [weakref.WeakMethod(each)() == each for each in (method, model.generate, Own.from_pretrained)],
        "signature": [list(inspect.signature(each).parameters) for each in (method, getattr(Own, name))],
        "by name": [pickle.dumps(each).hex() for each in (getattr(Own, name), Own.generate, Own.from_pretrained)],
        "copied": [duplicate(Own.generate) is Own.generate for duplicate in (copy.copy, copy.deepcopy)],
    }


torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
model = Heir(LlamaConfig(vocab_size=64, eos_token_id=None, **sizes)).eval()
tokens = model.generate(PROMPT, **TOKENS).tolist()
for pickler in dill, cloudpickle:
    Path(f"{pickler.__name__}.pickle").write_bytes(pickler.dumps(model.generate))
torch.save(model, "model.pt")
copies = [copy.copy(model), copy.deepcopy(model), torch.load("model.pt", weights_only=False)]
again = [each.generate(PROMPT, **TOKENS).tolist() for each in copies]
print("RESULT", json.dumps({"tokens": tokens, "again": again, **facts(model)}))
