"""The offline `LLM` in a plain loop, and then behind web servers with one client or with four."""

import json
import os

import rig_web
import torch
from rig_engine import ARGUMENTS
from rig_phases import Phases
from vllm import LLM, SamplingParams

llm = LLM(**ARGUMENTS, additional_config={"step_ms": 10})
torch.set_num_threads(2 * os.cpu_count())  # which the rig's worker, like a GPU's, has no work for
phases, waited = Phases(), {}


def answer():
    wanted = SamplingParams(max_tokens=15, ignore_eos=True, detokenize=False)
    return len(llm.generate({"prompt_token_ids": [3] * 20}, wanted, use_tqdm=False)[0].outputs[0].token_ids)


with rig_web.with_fastapi(answer) as port, rig_web.connect(port) as idle:
    with phases.of("alone"):
        rig_web.post(idle, "/lock")  # it stays connected
        for _ in range(8):
            answer()
        for path in "/loop", "/lock":
            rig_web.load(port, path, clients=1, each=8)
    for path in "/loop", "/lock":
        with phases.of(path):
            waited[path] = rig_web.load(port, path, clients=4, each=4)
with rig_web.with_one_thread(answer) as port, phases.of("backlog"):
    waited["backlog"] = rig_web.load(port, "/", clients=4, each=4)
print(
    "RESULT",
    json.dumps({"phases": phases, "waited": waited, "threads": torch.get_num_threads(), "cores": os.cpu_count()}),
)
