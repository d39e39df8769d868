"""What is random: an engine's configuration, and the traffic that it gets."""

import os
from dataclasses import dataclass
from random import Random

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

EXAMPLES = int(os.environ.get("EXAMPLES", "25"))  # for each scenario; raise it for a longer search
MAX_TOKENS = 64
FULL, SLIDING, MIXED, MAMBA = (None, None), (8, 8), (None, 8), (None, "mamba")


@dataclass(frozen=True)
class Arrival:
    turn: int = 0
    family: int = 0  # prompts of one family start alike
    common_tokens: int = 0
    own_tokens: int = 1
    max_tokens: int = 1
    n: int = 1
    priority: int = 0
    abort_after: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    drops_copies: bool = False  # it asks that those which it stores on the host go when it ends


@dataclass(frozen=True)
class Reset:
    turn: int
    running: bool
    connector: bool


@dataclass(frozen=True)
class Case:
    arrivals: list[Arrival]
    resets: tuple[Reset, ...] = ()
    windows: tuple[int | str | None, ...] = FULL
    block_size: int = 4
    spare_blocks: int = 1000  # beyond what the longest request needs
    token_budget: int = 4096
    prefix_caching: bool = True
    retention: int | None = 0  # --prefix-cache-retention-interval
    match_unit: int | None = None  # --prefix-match-unit
    policy: str = "fcfs"
    steps_in_flight: int = 1
    draft_tokens: int = 0
    pooling: bool = False
    connector: str | None = None
    host_blocks: int = 1000
    copy_delay: int = 0  # in steps, at most
    stop_chance: float = 0
    longest: int = MAX_TOKENS
    blocks: int | None = None  # in place of the spare ones
    top_requests: int = 32
    seed: int = 0


_CHOICES = {
    "windows": [FULL, MIXED, SLIDING],
    "spare_blocks": [0, 1, 3, 8, 40],
    "token_budget": [64, 16, 7],
    "prefix_caching": [True, True, True, False],
    "policy": ["fcfs", "priority"],
    "steps_in_flight": [1, 2],
    "draft_tokens": [0, 3],
    "host_blocks": [200, 40, 12],
    "copy_delay": [0, 2, 6],
    "stop_chance": [0.02, 0],
    "top_requests": [32, 32, 2, 0],
}


def _arrival(random):
    return Arrival(
        turn=random.randint(0, 30),
        family=random.randint(0, 2),
        common_tokens=random.randint(0, 24),
        own_tokens=random.randint(1, 10),
        max_tokens=random.randint(1, 26),
        n=random.choice([1, 1, 2, 3]),
        priority=random.randint(0, 3),
        abort_after=random.choice([*[None] * 15, 0, 1, 2, 6, 15]),
    )


def _reset(random):
    return Reset(random.randint(3, 50), running=random.random() < 0.5, connector=random.random() < 0.5)


def cases(**choices):
    """Hypothesis draws only a seed. Given each field, it makes many near copies, and few reach a load or a leak.

    It draws every seed of a small range: from a wide one it favours numbers that it finds in our source, so any
    edit would change the cases.
    """

    def case(seed):
        random = Random(seed)
        arrivals = [_arrival(random) for _ in range(random.randint(4, 9))]
        resets = tuple(_reset(random) for _ in range(random.randint(0, 2)))
        options = {name: random.choice(values) for name, values in (_CHOICES | choices).items()}
        return Case(arrivals, resets, seed=seed, **options)

    return st.sampled_from(range(EXAMPLES)).map(case)


# A smaller seed is no simpler, so nothing is shrunk.
seeded = settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
)
