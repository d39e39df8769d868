"""Whether the capacity curve comes true on vLLM's real scheduler, and what its model costs the reporter."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from random import Random

from running import megabytes, scheduler_results

from otel_llm_inference.capture.scheduler import samples
from otel_llm_inference.journal import events
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer

BLOCK, POOL = 16, 100_000


def capacity_curve():
    """With MOONCAKE_TRACE, the path of a trace from Mooncake's FAST'25 release, that is run too."""
    yield from scheduler_results("vllm_reruns.py")


def _samples_of_a_prompt(tokens):
    return samples.of_prompt(Random(0).choices(range(100_000), k=tokens))


def _fold(requests, blocks, prefixes):
    """A stand-in for an engine that never hits. Half of each prompt is one of so many prefixes, and the rest is new."""
    launch, draw, seen, repeats = Launch(Observer()), Random(0), bytearray(prefixes), 0
    described = events.EngineSeen("e", "e", "scripted", "1", "m"), events.PrefixCacheDescribed("e", BLOCK, "lru")
    for event in described:
        launch.apply(event, 0, 1)
    engine, spent, before = launch.engines["e"], 0.0, megabytes(os.getpid(), "RssAnon")
    places = [each >> events.SAMPLE_BITS << events.SAMPLE_BITS for each in _samples_of_a_prompt(blocks * BLOCK)]
    for number in range(1, requests + 1):
        shared, id, tokens = Random(prefix := draw.randrange(prefixes)), str(number), blocks * BLOCK + 1
        digests = [each.getrandbits(events.DIGEST_BITS) for each in (shared, draw) for _ in range(blocks // 2)]
        sampled = [
            at | (shared if at < places[len(places) // 2] else draw).getrandbits(events.SAMPLE_BITS) for at in places
        ]
        repeats += blocks // 2 * BLOCK * seen[prefix]
        seen[prefix] = 1
        began = time.process_time()
        for event in (
            events.RequestQueued("e", id, "text_completion", tokens, 1),
            events.BlocksHashed("e", id, 0, digests, samples=sampled),
            events.RequestAdmitted("e", id, number, 0),
            events.PoolChanged("e", "device", 0, 0, 0, POOL),
            events.RequestFinished("e", id, "length", 1, tokens),
        ):
            launch.apply(event, number, 1)
        launch.tick(number)
        spent += time.process_time() - began
    error = (engine.totals.misses["evicted"] - repeats) / engine.totals.tokens["input"]
    return megabytes(os.getpid(), "RssAnon") - before, spent / requests, error


def prefix_model():
    for requests, blocks, prefixes in (1_000_000, 12, 200_000), (2000, 8000, 400):
        with ProcessPoolExecutor(1) as fresh:
            grown, seconds, error = fresh.submit(_fold, requests, blocks, prefixes).result()
        label = f"The prefix model after {requests:,} prompts of {blocks * BLOCK:,} tokens"
        yield label, f"{grown:.0f} MB, {seconds * 1e3:.2f} ms a request, repeats off by {error * 100:+.1f} points"
