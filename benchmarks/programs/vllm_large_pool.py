"""Prints our CPU time in each decode step of vLLM's real scheduler, with as many blocks held as each argument says."""

import gc
import statistics
import sys
import time
from unittest.mock import patch

from vllm.v1.core.sched.scheduler import Scheduler

from engines.vllm.cases import Arrival, Case
from engines.vllm.traffic import Traffic
from otel_llm_inference.capture.scheduler import scheduling
from otel_llm_inference.journal import layout
from otel_llm_inference.patching import patcher
from otel_llm_inference.settings import Settings
from support.in_memory import journal_here

BATCH, BLOCK, STEPS, RING_BYTES = 64, 4, 1500, 8 << 20
FILL_NS = scheduling.FILL_NS
spent = [0]


def clocked(method, sign):
    def timed(*arguments):
        began = time.thread_time_ns()
        result = method(*arguments)
        spent[0] += sign * (time.thread_time_ns() - began)
        return result

    return timed


def our_times(traffic):
    """A clock outside our hooks less one inside them, in microseconds."""
    times = []
    for _ in range(STEPS):
        spent[0] = 0
        traffic.schedule()
        traffic.update()
        times.append(spent[0] / 1e3)
    return times


def measure(blocks):
    prompt, answer = blocks // BATCH * BLOCK, 3 * STEPS
    pool = blocks + BATCH * (answer // BLOCK + 2)
    case = Case([], block_size=BLOCK, blocks=pool, longest=prompt + answer, token_budget=1 << 18)
    with journal_here(Settings(), RING_BYTES) as journal, patch.object(scheduling, "FILL_NS", FILL_NS):
        traffic = Traffic(case)
        for number in range(BATCH):
            traffic.add(
                f"cmpl-{number:032x}", [10 + number] * (prompt + number % BLOCK), Arrival(max_tokens=answer - 8)
            )
        while not all(life.output_tokens for life in traffic.lives.values()):
            traffic.schedule()
            traffic.update()
        for name in "schedule", "update_from_output":
            setattr(traffic.scheduler, name, clocked(getattr(traffic.scheduler, name), 1))
        steady = our_times(traffic)
        journal.header[layout.GAPS_WORD] += 1  # as a reporter does when it finds that it has missed events
        recovering = our_times(traffic)
        patcher.remove_all()
    return steady, recovering


def summary(times):
    return f"{statistics.median(times):,.0f} / {statistics.quantiles(times, n=100)[-1]:,.0f} / {max(times):,.0f} µs"


for name in "schedule", "update_from_output":
    setattr(Scheduler, name, clocked(getattr(Scheduler, name), -1))
gc.disable()  # a full collection of the engine's own objects would be charged to whoever set it off
for blocks in map(int, sys.argv[1:]):
    steady, recovering = measure(blocks)
    gc.collect()
    label = f"Hook time with {blocks:,} blocks held: median / p99 / most"
    print(f"RESULT|{label}|{summary(steady)}; after a gap {summary(recovering)}", flush=True)
