"""Long requests are blamed for a full pool only if they held much of it."""

import random

import pytest

from unit.report.reporting import data, missing, point, request, span, write


def large_holder(folder, sizes):
    """These requests hold a pool that they fill, while one of them is preempted."""
    holders = [request(f"r{at}", 0, 10, blocks) for at, blocks in enumerate(sizes)]
    pool, preempted = point("kv_cache.limit", sum(sizes), {"tier": "device"}), span("preemption", 5, 5)
    found = {each["name"]: each for each in data(write(folder, pool, preempted, *holders))["findings"]}
    assert "preemption" in found
    return found.get("large-holder")


@pytest.mark.parametrize("seed", range(5))
def test_the_longest_requests_of_a_plain_overload_are_not_blamed(tmp_path, seed):
    chance = random.Random(seed)
    sizes = [298, 263, 229, *(chance.randint(30, 130) for _ in range(26))]
    assert sizes[0] > sum(sizes) / 10
    assert large_holder(tmp_path, sizes) is None


@pytest.mark.parametrize(("long", "figures"), [([400], ["1", "31", "40%"]), ([300, 300, 300], ["3", "33", "60%"])])
def test_a_few_that_held_much_of_the_pool_are(tmp_path, long, figures):
    found = large_holder(tmp_path, [*long, *[20] * 30])
    assert not missing(found["evidence"][-1], *figures)
    assert "crowd out" in found["advice"]
