"""Seeded loads whose requests arrive at fixed times, whatever the engine does.

`pace` multiplies the rates, which suit a GPU that takes 25 ms for a step of 256 tokens.
"""

import random
from typing import NamedTuple

SECONDS = 30


class Request(NamedTuple):
    arrival: float
    prompt: list[int]
    output_tokens: int


def chat(draw, pace):
    return [_question(draw, at) for at in _arrivals(draw, 8 * pace, 0, SECONDS)]


def burst(draw, pace):
    """Every ten seconds the rate is five times as high for two."""
    peaks = [at for start in range(4, SECONDS, 10) for at in _arrivals(draw, 14 * pace, start, start + 2)]
    return [_question(draw, at) for at in [*_arrivals(draw, 3.5 * pace, 0, SECONDS), *peaks]]


def documents(draw, pace):
    times = _arrivals(draw, 1.1 * pace, 0, SECONDS + 5)
    return [Request(at, _tokens(draw, draw.randint(1500, 6000)), _length(draw, 70, 200)) for at in times]


def turns(draw, pace):
    """Conversations share a system prompt, and each turn repeats the ones before it with their answers."""
    system, requests = _tokens(draw, 300), []
    for at in _arrivals(draw, 2 * pace, -10, SECONDS):
        history = system
        for _ in range(draw.randint(2, 5)):
            history = history + _tokens(draw, _length(draw, 180, 800))
            requests.append(Request(at, history, length := _length(draw, 80, 250)))
            history = history + [3 + (len(history) + each) % 900 for each in range(length)]  # as the rig answers
            at += draw.uniform(4, 8)
    return [each for each in requests if 0 <= each.arrival < SECONDS]


def short_chat(draw, pace):
    """Chat for a model that runs on one CPU core."""
    times = _arrivals(draw, pace, 0, SECONDS + 10)
    return [Request(at, _tokens(draw, _length(draw, 40, 150)), _length(draw, 16, 40)) for at in times]


def requests_of(name, pace):
    load = {each.__name__: each for each in (chat, burst, documents, turns, short_chat)}[name]
    return sorted(load(random.Random(name), pace))


def _question(draw, at):
    return Request(at, _tokens(draw, _length(draw, 300, 2000)), _length(draw, 100, 300))


def _arrivals(draw, rate, start, end):
    while (start := start + draw.expovariate(rate)) < end:
        yield start


def _length(draw, median, longest):
    return max(4, min(longest, round(median * draw.lognormvariate(0, 0.7))))


def _tokens(draw, length):
    return draw.choices(range(3, 1000), k=length)
