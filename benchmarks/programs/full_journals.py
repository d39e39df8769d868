"""Engines in processes of their own fill their journals through the public API, and then wait for a line of input.

Arguments: the number of engines, and the steps of each.
"""

import itertools
import random
import subprocess
import sys

from otel_llm_inference import Engine

BATCH, BLOCK, BLOCKS_EACH = 64, 16, 64


def serve(steps):
    engine, chance = Engine("traffic", model="none"), random.Random(steps)
    engine.set_kv_cache(blocks=BATCH * BLOCKS_EACH, block_size=BLOCK, block_bytes=1)
    numbers, slots = itertools.count(), {}  # each slot's request, its tokens, and those at which it ends
    for _ in range(steps):
        decode, prefill = [name for name, *_ in slots.values()], {}
        for slot in range(BATCH):
            if is_new := slot not in slots:
                name, prompt = f"request-{steps}-{next(numbers):08}", chance.randint(20, 500)
                slots[slot], prefill[name] = [name, prompt, prompt + chance.randint(50, 400)], prompt
                engine.add_request(name, prompt_tokens=prompt)
            name, tokens, _ = slots[slot]
            if is_new or tokens % BLOCK == 0:
                engine.set_blocks(name, device=range(slot * BLOCKS_EACH, slot * BLOCKS_EACH + tokens // BLOCK + 1))
        with engine.step(prefill=prefill, decode=decode):
            pass
        for slot, each in list(slots.items()):
            each[1] += 1
            if each[1] == each[2]:
                engine.finish_request(slots.pop(slot)[0])
    print("full", flush=True)
    sys.stdin.readline()


if len(sys.argv) == 2:
    serve(int(sys.argv[1]))
else:
    pipes, engines = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, []
    for number in range(int(sys.argv[1])):
        engines.append(subprocess.Popen([sys.executable, __file__, str(int(sys.argv[2]) + number)], **pipes))
    for each in engines:
        each.stdout.readline()
    print("full", flush=True)
    sys.stdin.readline()
    for each in engines:
        each.communicate()
