"""A stand-in engine at large sizes, which calls the public API and sleeps. Its argument is a `Load` as JSON."""

import json
import random
import sys
import time
from collections import deque
from typing import NamedTuple

from otel_llm_inference import Engine

BLOCK_TOKENS = 16


class Load(NamedTuple):
    """Lengths are drawn evenly between the two that are given."""

    requests: int
    batch: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    step_seconds: float
    prefill_token_seconds: float = 0
    waiting: int = 0  # the queue is kept this long
    tenants: int = 0


load, draw = Load(**json.loads(sys.argv[1])), random.Random(1)
slot_blocks = load.prompt_tokens[1] // BLOCK_TOKENS + 1
most_admitted = 2 * load.batch // sum(load.output_tokens) + 1
engine = Engine("toy", model="toy")
engine.set_kv_cache(blocks=load.batch * slot_blocks, block_size=BLOCK_TOKENS, block_bytes=4096)
queue, free_slots, slots, tokens_left = deque(), list(range(load.batch)), {}, {}
sent = steps = inputs = outputs = 0

while sent < load.requests or queue or slots:
    admitted = min(most_admitted, len(free_slots))
    while sent < load.requests and len(queue) < load.waiting + admitted:
        sent += 1
        id, prompt = f"cmpl-{sent:032x}", draw.randint(*load.prompt_tokens)
        tenant = f"tenant-{sent % load.tenants}" if load.tenants else None
        engine.add_request(id, prompt_tokens=prompt, tenant=tenant)
        queue.append((id, prompt))
    prefill = dict(queue.popleft() for _ in range(min(admitted, len(queue))))
    for id, prompt in prefill.items():
        slots[id] = free_slots.pop()
        first = slots[id] * slot_blocks
        engine.set_blocks(id, device=range(first, first + prompt // BLOCK_TOKENS + 1))
    with engine.step(prefill=prefill, decode=list(tokens_left)):
        time.sleep(load.step_seconds + load.prefill_token_seconds * sum(prefill.values()))
    tokens_left |= {id: draw.randint(*load.output_tokens) for id in prefill}
    steps, inputs, outputs = steps + 1, inputs + sum(prefill.values()), outputs + len(tokens_left)
    tokens_left = {id: left - 1 for id, left in tokens_left.items()}
    for id in [id for id, left in tokens_left.items() if not left]:
        del tokens_left[id]
        free_slots.append(slots.pop(id))
        engine.finish_request(id, reason="length")

totals = {"requests": sent, "steps": steps, "input": inputs, "output": outputs, "ended": time.monotonic()}
print("RESULT", json.dumps(totals))
