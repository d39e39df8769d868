"""Loads that reuse prefixes, on vLLM's real scheduler, with the engine's own count of hits and evictions."""

from collections import deque
from random import Random
from typing import NamedTuple

from engines.vllm.cases import Arrival, Case
from engines.vllm.reporting import attributes, reporting
from engines.vllm.traffic import Traffic
from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.analysis.findings.prefixes import prefix_misses

BLOCK = 16


class Ask(NamedTuple):
    prompt: list
    tokens: int
    follow_ups: tuple = ()  # further turns, each of which goes on from all before it
    prompt_logprobs: int | None = None
    cache_salt: str | None = None


def words(draw, count):
    return [draw.randrange(5, 1000) for _ in range(count)]


def cyclic(requests=400):
    draw = Random(1)
    systems = [words(draw, 320) for _ in range(40)]
    return [Ask(systems[at % 40] + words(draw, 30), 8) for at in range(requests)]


def shared_prefix(requests=400):
    draw = Random(2)
    systems, weights = (
        [words(draw, draw.randint(100, 500)) for _ in range(120)],
        [1 / rank**0.7 for rank in range(1, 121)],
    )
    return [
        Ask(draw.choices(systems, weights)[0] + words(draw, draw.randint(5, 80)), draw.randint(2, 20))
        for _ in range(requests)
    ]


def multi_turn(conversations=100):
    draw = Random(3)
    system = words(draw, 64)

    def turn():
        return words(draw, draw.randint(10, 90)), draw.randint(8, 36)

    return [
        Ask(system + words(draw, 90), 20, tuple(turn() for _ in range(draw.randint(1, 5))))
        for _ in range(conversations)
    ]


class Outcome(NamedTuple):
    tokens: int
    hits: int
    evictions: int
    ours: dict  # metric -> its series
    requests: list  # the attributes of their spans
    finding: Finding | None  # on the prefix cache

    @property
    def misses(self):
        return {cause: tokens for cause, tokens in self.ours["kv_cache.misses"].items() if tokens}

    def projected(self, factor):
        return self.ours["kv_cache.projected_hits"][factor] / self.tokens


def serve(asks, blocks, concurrency, longest=2048, **case):
    """A conversation's next turn comes back after up to 60 other requests."""
    with reporting(ring_bytes=1 << 22, measures_fill=False) as reporter:
        traffic = Traffic(
            Case([], blocks=blocks, longest=longest, **{"block_size": BLOCK, "token_budget": 2048} | case)
        )
        pool, evictions = traffic.scheduler.kv_cache_manager.block_pool, []
        evict = pool._maybe_evict_cached_block
        pool._maybe_evict_cached_block = lambda block: evictions.append(evict(block))
        waiting, live, draw = deque(asks), {}, Random(4)
        while waiting or live:
            while waiting and len(live) < concurrency:
                live[id := f"r{len(traffic.lives)}"] = ask = waiting.popleft()
                traffic.add(
                    id,
                    list(ask.prompt),
                    Arrival(max_tokens=ask.tokens, prompt_logprobs=ask.prompt_logprobs, cache_salt=ask.cache_salt),
                )
            traffic.schedule()
            if len(traffic._in_flight) == traffic.case.steps_in_flight:
                traffic.update()
            for id in [id for id in live if traffic.lives[id].reason]:
                if turns := live.pop(id).follow_ups:
                    prompt = [*traffic.lives[id].request.all_token_ids, *turns[0][0]]
                    waiting.insert(draw.randrange(60), Ask(prompt, turns[0][1], turns[1:]))
                reporter.follower.poll(hold_back=0)
        reporter.read()
        labels = {
            "kv_cache.projected_hits": "capacity.factor",
            "kv_cache.misses": "miss.cause",
            "kv_cache.hits": "hit.source",
        }
        ours = {name: reporter.series(name, label) for name, label in labels.items()}
        ours["kv_cache.evictions"] = reporter.value("kv_cache.evictions")
        requests = [*map(attributes, reporter.spans("request"))]
        finding = prefix_misses(reporter.recorded())
    lives = traffic.lives.values()
    return Outcome(
        sum(each.request.num_prompt_tokens for each in lives),
        sum(each.hits[0] for each in lives),
        sum(evictions),
        ours,
        requests,
        finding,
    )
