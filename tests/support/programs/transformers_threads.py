"""A small Llama generates for six seconds with OMP_NUM_THREADS threads. The argument is the number of such workers."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_hidden_layers": 4}
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=8000, eos_token_id=None, **sizes))


def generate():
    model.generate(torch.ones(1, 16, dtype=torch.long), max_new_tokens=10)


other = None
if (workers := int(sys.argv[1])) > 1:
    generate()  # the launch begins here, so that the next worker joins it
    other = subprocess.Popen([sys.executable, __file__, str(workers - 1)])
else:
    Path("ready").touch()
while not Path("go-on").exists():
    time.sleep(0.05)
calls, end = 0, time.monotonic() + 6
while time.monotonic() < end:
    generate()
    calls += 1
if other:
    other.wait()
print("RESULT", json.dumps(calls), flush=True)
