"""`generate()` with 64 threads, with no cache and behind a web server, and with none of those."""

import json
import time

import rig_web
import torch
from rig_phases import Phases
from rig_transformers import prompts, tiny_model

torch.set_num_threads(64)
phases, model, computed = Phases(), tiny_model(), []
model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))


def generate(rows, length, tokens, **options):
    """Returns how many tokens the model computed."""
    computed.clear()
    model.generate(torch.tensor(prompts(rows, length)), max_new_tokens=tokens, do_sample=False, **options)
    return sum(computed)


def small_operations(*_):
    """Each is just large enough to be shared out among the threads, as those of a small model are."""
    for _ in range(20):
        scratch.fill_(1)


def keep_generating(seconds):
    """Returns the CPU time of one call."""
    began, end, calls = time.process_time(), time.monotonic() + seconds, 0
    while time.monotonic() < end:
        generate(1, 4, 10)
        calls += 1
    return (time.process_time() - began) / calls


def answer():
    with model.register_forward_pre_hook(lambda *_: time.sleep(0.02)):  # as if it waited for a GPU
        return generate(1, 4, 8)


scratch, truth = torch.empty(1 << 21, dtype=torch.int8), {}
with model.register_forward_pre_hook(small_operations):
    with phases.of("threads"):
        truth["crowded"] = keep_generating(5)
    torch.set_num_threads(1)
    with phases.of("healthy"):  # the pool's threads are still there, as they are on a GPU's host
        truth["uncrowded"] = keep_generating(3)
        truth["cached"] = generate(2, 50, 40)
with phases.of("no cache"):
    truth["uncached"] = generate(2, 50, 40, use_cache=False)
with rig_web.with_fastapi(answer) as port, phases.of("blocking"):
    rig_web.load(port, "/lock", clients=4, each=4)
print("RESULT", json.dumps({"phases": phases, **truth}))
