"""When the reporter has missed events, the KV figures become right again by themselves."""

from collections import Counter

import pytest
from hypothesis import given

from engines.vllm.cases import FULL, Arrival, Case, cases, seeded
from engines.vllm.comparison import check_cache
from engines.vllm.reporting import reporting
from engines.vllm.traffic import Traffic

pytestmark = pytest.mark.engine

RING_BYTES = 2048


def lost_events(reporter):
    return reporter.series("dropped", "dropped.reason")["overrun"]


@pytest.mark.parametrize(
    ("connector", "situation"), [(None, "preemption"), ("native", "host copies"), ("foreign", "retention")]
)
def test_the_next_step_puts_them_right(connector, situation):
    reached = Counter()

    @seeded
    @given(cases(connector=[connector], windows=[FULL], copy_delay=[12], spare_blocks=[1]))
    def check(case):
        period = 20 + case.seed % 20
        with reporting(case.top_requests, RING_BYTES, measures_fill=case.seed % 2) as reporter:
            traffic, lost, is_behind = Traffic(case), 0, False
            for number, call in enumerate(traffic.play()):
                if number % period > 4:
                    continue
                reporter.read()
                if lost_events(reporter) > lost:
                    lost, is_behind = lost_events(reporter), True
                elif call == "schedule" and is_behind:
                    is_behind = False
                    reached["recovery"] += 1
                if not is_behind:
                    check_cache(traffic, reporter)
        reached.update(traffic.reached)

    check()
    assert reached["recovery"] > 10
    assert reached[situation] > 0


@pytest.mark.parametrize("connector", [None, "native in chunks", "simple"])
def test_an_engine_that_has_become_idle_needs_no_next_step(connector):
    """The short request ends unseen, and the long one's last steps change nothing on the host."""
    arrivals = [Arrival(own_tokens=20, max_tokens=5), Arrival(own_tokens=33, max_tokens=14)]
    with reporting(ring_bytes=RING_BYTES) as reporter:
        traffic = Traffic(Case(arrivals, block_size=16, connector=connector))
        for number, _ in enumerate(traffic.play()):
            if number < 3:
                reporter.read()
        reporter.read()
        assert lost_events(reporter) > 0
        assert check_cache(traffic, reporter) == {}
