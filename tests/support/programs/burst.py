"""Queues 20,000 requests at once through the public API, serves them as fast as it can, and prints its own counts."""

import json
from collections import Counter

from otel_llm_inference import Engine

REQUESTS, BATCH, PROMPT, OUTPUT = 20_000, 250, 40, 8

engine = Engine("burst", model="none")
engine.set_kv_cache(blocks=BATCH * 4, block_size=16, block_bytes=1)
names, counts = [f"cmpl-{number:032x}" for number in range(REQUESTS)], Counter()
for name in names:
    engine.add_request(name, prompt_tokens=PROMPT, max_tokens=OUTPUT)
for first in range(0, REQUESTS, BATCH):
    batch = names[first : first + BATCH]
    for slot, name in enumerate(batch):
        engine.set_blocks(name, device=range(slot * 4, slot * 4 + 3))
    for token in range(OUTPUT):
        with engine.step(decode=batch) if token else engine.step(prefill=dict.fromkeys(batch, PROMPT)):
            counts.update(steps=1, output=len(batch))
    for name in batch:
        engine.finish_request(name, reason="length")
        counts.update(requests=1, input=PROMPT)
print("RESULT", json.dumps(counts))
