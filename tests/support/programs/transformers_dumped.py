"""Continuous batching with chunks, late arrivals, a cancellation and soft resets. It notes what the model is given."""

import json
import sys
from pathlib import Path

from opentelemetry import trace
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "rig"))
from rig_transformers import batching, greedy, prompts, tiny_model

tiny_model(layers=1).save_pretrained("tiny")
model = AutoModelForCausalLM.from_pretrained("tiny")
manager = model.init_continuous_batching(greedy(30), batching(max_batch_tokens=16))
waiting, given = prompts(5, 12), []


def before_forward(module, args, kwargs):
    processor = manager.batch_processor
    if processor is None:  # the engine is only looking at the model
        return
    ids = [entry.state.request_id for entry in processor.inputs_and_outputs.requests_in_batch]
    tables = [[list(each.block_table[id]) for each in processor.cache.cache_allocators.values()] for id in ids]
    given.append([kwargs["input_ids"][0].tolist(), kwargs["position_ids"][0].tolist(), ids, tables])
    if len(given) in (4, 7):
        manager.add_request(waiting.pop(), f"late-{len(given)}")
    if len(given) == 9:
        manager.cancel_request("cancelled")


model.register_forward_pre_hook(before_forward, with_kwargs=True)
manager.add_request(waiting.pop(), "first")
manager.add_request(waiting.pop(), "cancelled")
with trace.get_tracer("program").start_as_current_span("caller"):
    manager.add_request(waiting.pop(), "in-span")
manager.start()
results = [manager.get_result(timeout=120) for _ in range(4)]
manager.stop()
print("RESULT", json.dumps({"given": given, "tokens": {each.request_id: each.generated_tokens for each in results}}))
