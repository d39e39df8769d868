"""500 steps and 25,000 tokens a second, through the public API. Arguments: the seconds, and requests a second."""

import itertools
import json
import sys
import time

from otel_llm_inference import Engine

BATCH, PROMPT, OUTPUT, BLOCK = 50, 80, 25_000 // int(sys.argv[2]), 16

engine = Engine("traffic", model="none")
engine.set_kv_cache(blocks=BATCH * 16, block_size=BLOCK, block_bytes=1)
numbers, slots, start = itertools.count(), {}, time.monotonic()
for step in range(500 * int(sys.argv[1])):
    time.sleep(max(0, start + step / 500 - time.monotonic()))
    decode, prefill = [name for name, _ in slots.values()], {}
    for slot in range(min(BATCH, 1 + step * BATCH // OUTPUT)):
        if slot not in slots:
            slots[slot] = f"request-{next(numbers):08}", step
            engine.add_request(slots[slot][0], prompt_tokens=PROMPT)
            prefill[slots[slot][0]] = PROMPT
        name, first = slots[slot]
        if (step - first) % BLOCK == 0:
            engine.set_blocks(name, device=range(slot * 16, slot * 16 + (PROMPT + step - first) // BLOCK + 1))
    with engine.step(prefill=prefill, decode=decode):
        pass
    for slot, (_, first) in list(slots.items()):
        if step - first + 1 == OUTPUT:
            engine.finish_request(slots.pop(slot)[0])
print("RESULT", json.dumps({"requests": next(numbers), "steps": step + 1, "seconds": time.monotonic() - start}))
