"""No hook loops over the batch in a steady decode step: one in which nobody joins, leaves or fills a block."""

import sys
from pathlib import Path

import pytest

import otel_llm_inference
from inside_vllm.cases import FULL, MIXED, Arrival, Case
from inside_vllm.reporting import reporting
from inside_vllm.traffic import Traffic

pytestmark = pytest.mark.engine

PRODUCT = str(Path(otel_llm_inference.__file__).parent)


def traced_events(work):
    """Our calls and lines, and the calls that we make into anybody else's Python but the hooked function's."""
    events = 0

    def trace(frame, event, _):
        nonlocal events
        is_ours = frame.f_code.co_filename.startswith(PRODUCT)
        events += is_ours or frame.f_back.f_code.co_filename.startswith(PRODUCT)
        return trace if is_ours else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return events


def steady_step_events(batch, **options):
    arrivals = [Arrival(common_tokens=16, own_tokens=17, max_tokens=20)] * batch
    with reporting():
        traffic = Traffic(Case(arrivals, block_size=16, **options))
        calls = traffic.play()
        while len(traffic.batch_sizes) < 6:
            next(calls)
        events = traced_events(lambda: (next(calls), next(calls)))
        assert traffic.batch_sizes == [batch] * 7
        assert traffic.host is None or traffic.worker.stored > batch
    return events


@pytest.mark.parametrize("connector", [None, "native", "simple"])
@pytest.mark.parametrize(("windows", "steps_in_flight"), [(FULL, 1), (FULL, 2), (MIXED, 2)])
def test_our_python_does_not_grow_with_the_batch(connector, windows, steps_in_flight):
    options = {"connector": connector, "windows": windows, "steps_in_flight": steps_in_flight}
    few, many = steady_step_events(2, **options), steady_step_events(64, **options)
    print(f"{few} events")
    assert few > 0
    assert many == few
