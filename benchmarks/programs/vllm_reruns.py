"""Projects the hit rate of larger pools, and then runs the same load with each."""

import json
import os
from itertools import islice
from random import Random

from engines.vllm import prefix_loads as loads
from engines.vllm.prefix_loads import BLOCK, Ask, serve, words

TRACE_BLOCK, TRACE_REQUESTS = 512, 3000


def mooncake(path):
    """Each of the trace's blocks of 512 tokens becomes one of 16."""
    scale, asks = TRACE_BLOCK // BLOCK, []
    with open(path) as lines:
        for row in map(json.loads, islice(lines, TRACE_REQUESTS)):
            prompt = [token for id in row["hash_ids"] for token in words(Random(id), BLOCK)]
            asks.append(Ask(prompt[: -(-row["input_length"] // scale)], max(1, row["output_length"] // scale)))
    return asks


def report(name, asks, concurrency, blocks):
    options = {"steps_in_flight": 1 + (concurrency > 1), "longest": 4096}
    today = serve(asks, blocks, concurrency, **options)
    cells = [f"1x {today.projected('1'):.1%}"]
    for factor in 2, 4, 8:
        then = serve(asks, blocks * factor, concurrency, **options)
        cells.append(f"{factor}x {today.projected(str(factor)):.1%} / {then.hits / then.tokens:.1%}")
    cells.append(f"evictions {today.ours['kv_cache.evictions']:,} / {today.evictions:,}")
    print(f"RESULT|Projected / rerun, {name}, {concurrency} at a time|{'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    for concurrency, blocks in (1, 260), (32, 800):
        for load in loads.cyclic, loads.shared_prefix, loads.multi_turn:
            report(load.__name__, load(), concurrency, blocks)
        if path := os.environ.get("MOONCAKE_TRACE"):
            report("Mooncake", mooncake(path), concurrency, 2500)
