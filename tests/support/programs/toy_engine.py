"""A small engine on the public API, for fault tests. It runs the Python in its argument, with `serve` at hand.

Every request has a prompt of 5 tokens and gets 20. A block holds 4.
"""

import hashlib
import json
import sys
import time
from pathlib import Path

from otel_llm_inference import Engine

PROMPT, OUTPUT = 5, 20
engine = Engine("toy", model="toy")
engine.set_kv_cache(blocks=4096, block_size=4, block_bytes=16)
digest = hashlib.sha256()


def serve(names=("a", "b", "c"), in_step=lambda number: None, engine=engine):
    for name in names:
        engine.add_request(name, prompt_tokens=PROMPT)
    for number in range(1, OUTPUT + 1):
        length = PROMPT + number - 1
        for at, name in enumerate(names) if number == 1 or length % 4 == 1 else ():
            engine.set_blocks(name, device=range(8 * at, 8 * at + (length + 3) // 4))
        with engine.step(decode=names) if number > 1 else engine.step(prefill=dict.fromkeys(names, PROMPT)):
            in_step(number)
            digest.update(f"{number} {len(names)}".encode())
    for name in names:
        engine.finish_request(name)


def at(step, action):
    return lambda number: number == step and action()


def pause(name):
    """Tell the test that we are here, and wait for its word."""
    Path(f"{name}.reached").touch()
    while not Path(f"{name}.go").exists():
        time.sleep(0.02)


if __name__ == "__main__":
    exec(sys.argv[1])
    print("RESULT", json.dumps(digest.hexdigest()), flush=True)
