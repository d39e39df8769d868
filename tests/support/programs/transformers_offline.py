"""Compiled continuous batching that swaps, then a compiled `generate()`. It leaves its model for a server to load."""

import gc
import json
import sys
from collections import Counter
from pathlib import Path

import torch
from opentelemetry import trace
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, CompileConfig, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).parents[1] / "rig"))
from rig_transformers import VOCABULARY, batching, gibibytes, greedy, prompts, tiny_model, unpinned

graphs, result = Counter(), {}


def counting(name):
    def backend(graph, inputs, **options):
        graphs[name] += 1
        return graph.forward

    return backend


def save():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", chat_template=template).save_pretrained("tiny")
    tiny_model(layers=1).save_pretrained("tiny")


gc.freeze()  # the engine and Dynamo collect garbage, and torch's objects make that slow
save()
model = AutoModelForCausalLM.from_pretrained("tiny")
# The engine's compiled step stays, but the model is left out of it: tracing that takes 20 graph breaks and 10 s.
model.forward = torch.compiler.disable(model.forward)
fixed = CompileConfig(backend=counting("batching"), mode="default", dynamic=False)
config = batching(cpu_offload_space=gibibytes(3, 1024), max_batch_tokens=96, varlen_compile_config=fixed)
with unpinned(), trace.get_tracer("program").start_as_current_span("caller"):
    outputs = model.generate_batch(prompts(4, 12), greedy(30), config)
result["batching"] = {id: output.generated_tokens for id, output in outputs.items()}
del model.forward

compiled = CompileConfig(backend=counting("generate"), mode="default", fullgraph=True)
compiled._compile_all_devices = True
torch.manual_seed(3)
inputs = torch.tensor(prompts(2, 6))
options = {"max_new_tokens": 5, "cache_implementation": "static", "compile_config": compiled}
result["sampled"] = [model.generate(inputs, do_sample=True, **options).tolist() for _ in range(2)]
model.lm_head = torch.compile(model.lm_head, backend=counting("beams"), fullgraph=True)
result["beams"] = model.generate(inputs[:1], num_beams=2, max_new_tokens=3).tolist()
result |= {"graphs": graphs, "frames": dict(torch._dynamo.utils.counters["frames"])}
result["compiles"] = [each.compile_id for each in torch._dynamo.utils.get_compilation_metrics()]
print("RESULT", json.dumps(result))
