"""The engine's side of a benchmark: it waits for an order, keeps a batch full for some seconds, and answers."""

import itertools
import json
import random
import time

PROMPT_TOKENS, OUTPUT_TOKENS = 80, 128
_numbers = itertools.count()


def new_request():
    number = next(_numbers)
    return f"request-{number:08}", random.Random(number).choices(range(3, 900), k=PROMPT_TOKENS)


def first_lengths(batch):
    """Requests that end at different steps, as they do under real load."""
    return [1 + at * OUTPUT_TOKENS // batch for at in range(batch)]


class Meter:
    """Counts from the end of the first second, by when the batch is full."""

    def __init__(self, seconds):
        self._start = time.perf_counter() + 1
        self._end = self._start + seconds
        self._times, self._tokens = [], []

    def goes_on(self, tokens):
        now = time.perf_counter()
        if tokens and now > self._start:
            self._times.append(now)
            self._tokens.append(tokens)
        return now < self._end or len(self._times) < 3

    def result(self):
        gaps = sorted(later - earlier for earlier, later in itertools.pairwise(self._times))
        return {"throughput": sum(self._tokens[1:]) / sum(gaps), "p99": gaps[int(len(gaps) * 0.99)]}


def serve_orders(run_round, engine_pid):
    with open("orders") as orders, open("answers", "w", buffering=1) as answers:
        print(json.dumps(engine_pid), file=answers)
        for order in orders:
            print(json.dumps(run_round(**json.loads(order))), file=answers)
