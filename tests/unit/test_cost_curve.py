"""The fitted curve where no step has been: beside a jump, and beyond the largest step."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from otel_llm_inference.state.cost.curve import Curve
from otel_llm_inference.state.cost.fit import Fit, Point
from otel_llm_inference.tuning.inputs import Job, Limits, Scenario
from otel_llm_inference.tuning.replay import replay
from support.rig.gpu_curve import CURVES, LARGEST_GRAPH


def true_time(tokens):
    """Without attention, which has its own price."""
    return replace(CURVES["8b"], pair=0).seconds([(tokens, 0)]) * 1e9


def fitted(sizes, time=true_time):
    return Fit([Point(each, {}, time(each), 15) for each in sizes]).curve


def up_to(budget):
    return fitted({*range(2, 32, 3), *range(32, budget + 1, budget // 32)})


def test_a_jump_after_a_power_of_two_is_kept_whole_and_on_its_own_side():
    def tiled(tokens):
        return 1e7 * max(2, -(-tokens // 128))

    curve = fitted([1, 8, 64, 140, 200, 250, 259, 300, 380], tiled)
    sizes = 250, 256, 257, 259
    assert [*map(curve.time_of_tokens, sizes)] == pytest.approx([*map(tiled, sizes)], rel=0.04)


@pytest.mark.parametrize("budget", [256, LARGEST_GRAPH, 2048])
def test_beyond_the_largest_step_the_true_time_is_within_the_doubt(budget):
    curve, tokens = up_to(budget), 4 * budget
    allowed = max(curve.doubt_of_tokens(tokens), true_time(tokens) / 10)
    assert curve.time_of_tokens(tokens) == pytest.approx(true_time(tokens), abs=allowed)


def test_a_replay_is_in_doubt_only_beyond_steps_that_hardly_computed():
    def doubt(recorded, budget):
        jobs = [Job(at, 4000, 4) for at in range(3)]
        found = replay(Scenario(jobs, Limits("vllm", 8, budget, 10_000, 16), up_to(recorded)))
        return found.doubt / found.busy

    assert (doubt(256, 256), doubt(256, 2048) > 0.2, doubt(2048, 4096) < 0.02) == (0, True, True)


def test_context_beyond_the_most_that_was_seen_is_in_doubt_by_what_it_costs():
    def doubt(slots):
        cost = Curve([1, 4096], [1e7, 1e7], {"context": 500}, {"context": 10_000, "rows": 16, "pairs": 1e9})
        found = replay(Scenario([Job(0, 4000, 900)] * 16, Limits("vllm", slots, 4096, 10_000, 16), cost))
        return found.doubt / found.busy

    context = 16 * 4450
    assert [doubt(2), doubt(16)] == pytest.approx([0, (context - 10_000) * 500 / (1e7 + context * 500)], abs=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_more_tokens_never_take_less_time_and_each_knot_keeps_its_own(seed):
    draw = random.Random(seed)
    knots = sorted(draw.sample(range(1, 700), count := draw.randint(1, 8)))
    curve = Curve(knots, sorted(draw.lognormvariate(16, 1) for _ in range(count)), {}, {})
    assert all(a <= b * (1 + 1e-9) for a, b in pairwise(map(curve.time_of_tokens, range(1, 1500))))
    assert [*map(curve.time_of_tokens, knots)] == pytest.approx(curve.times)
