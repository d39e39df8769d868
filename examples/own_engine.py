"""A toy engine that describes itself through the public API. It runs the same with instrumentation off."""

import time

from otel_llm_inference import Engine, warmup_phase

BLOCK_SIZE, BLOCKS = 4, 8

engine = Engine("toy", model="echo")
engine.set_kv_cache(blocks=BLOCKS, block_size=BLOCK_SIZE, block_bytes=4096)
with engine.warmup(), warmup_phase("decode", batch_size=2, tokens=2):
    time.sleep(0.01)  # a real engine runs its model here

free = list(range(BLOCKS))
lengths = {"short": 3, "long": 9}
tables = {id: [] for id in lengths}
for id, length in lengths.items():
    engine.add_request(id, prompt_tokens=length, max_tokens=5)

for number in range(5):
    for id, table in tables.items():
        while len(table) * BLOCK_SIZE < lengths[id]:
            table.append(free.pop())
            engine.set_blocks(id, device=table)
    with engine.step(decode=list(lengths)) if number else engine.step(prefill=lengths):
        time.sleep(0.01)  # and here
    lengths = {id: length + 1 for id, length in lengths.items()}

for id, table in tables.items():
    engine.finish_request(id, reason="length")
    print(id, "held", len(table), "blocks")
