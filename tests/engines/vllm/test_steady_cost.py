"""Our work in a decode step grows neither with the batch, unless blocks change, nor with the context."""

import gc
import sys
from pathlib import Path

import pytest
from rig_engine import ARGUMENTS
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.v1.core.kv_cache_utils import KVCacheBlock

import otel_llm_inference
from engines.vllm.cases import FULL, MAMBA, MIXED, Arrival, Case
from engines.vllm.reporting import reporting
from engines.vllm.traffic import Traffic
from otel_llm_inference import engines, native
from otel_llm_inference.settings import Settings
from support.in_memory import InMemoryReporter, journal_here
from support.telemetry import Telemetry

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
    gc.disable()  # its callbacks and finalisers would pass for our calls
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
        gc.enable()
    return events


def steady_step_events(batch, **options):
    loads_nothing = options.get("connector") == "foreign"  # that connector loads each prompt of an odd length
    arrivals = [Arrival(common_tokens=16, own_tokens=17 + loads_nothing, max_tokens=20)] * batch
    with reporting(measures_fill=False):
        traffic = Traffic(Case(arrivals, block_size=16, **options))
        calls = traffic.play()
        while len(traffic.batch_sizes) < 6:
            next(calls)
        events = traced_events(lambda: (next(calls), next(calls)))
        assert traffic.batch_sizes == [batch] * 7
        assert traffic.host is None or traffic.worker.stored > batch
    return events


@pytest.mark.parametrize("connector", [None, "foreign", "native", "simple"])
@pytest.mark.parametrize(("windows", "steps_in_flight"), [(FULL, 1), (FULL, 2), (MIXED, 2)])
def test_our_python_does_not_grow_with_the_batch(connector, windows, steps_in_flight):
    options = {"connector": connector, "windows": windows, "steps_in_flight": steps_in_flight}
    few, many = steady_step_events(2, **options), steady_step_events(64, **options)
    print(f"{few} events")
    assert (few == 0) == (native.extension is not None and connector in (None, "foreign"))
    assert many == few


def test_to_count_drafts_takes_no_python_with_the_extension():
    few, many = (steady_step_events(batch, steps_in_flight=2, draft_tokens=1) for batch in (2, 64))
    assert few == many == 0 if native.extension is not None else many > few


def test_a_steady_step_of_the_whole_engine_enters_few_of_our_functions(monkeypatch):
    """None with the extension. The fallback's ceiling includes the journal's and the worker's functions."""
    entered, settings = set(), Settings()
    monkeypatch.setattr("vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING", False)

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PRODUCT):
            entered.add(frame.f_code.co_qualname)

    with journal_here(settings, measures_fill=False) as journal:
        engines.install()
        try:
            engine = LLMEngine.from_engine_args(EngineArgs(**ARGUMENTS), enable_multiprocessing=False)
            for number in range(64):
                sampling = SamplingParams(max_tokens=50, ignore_eos=True, detokenize=False)
                engine.add_request(str(number), {"prompt_token_ids": [3 + number] * 4}, sampling)
            core = engine.engine_core.engine_core
            for _ in range(5):
                core.step_fn()
            sys.setprofile(profile)
            outputs = core.step_fn()[0][0].outputs
            sys.setprofile(None)
        finally:
            engines.uninstall()
        (reporter := InMemoryReporter(settings, journal.path.parent)).follower.poll(hold_back=0)
        reporter.export_to(seen := Telemetry())
        reporter.follower.finish()
    assert len(outputs) == 64
    assert seen.total("tokens", {"token.type": "output"}) >= 5 * 64
    assert len(entered) <= (0 if native.extension is not None else 23), entered


def blocks_read(context, windows, monkeypatch):
    """How often we look at a block in 8 decode steps of 8 staggered requests, and then to preempt one."""
    reads, slot = [0], KVCacheBlock.block_id

    def read(block):
        reads[0] += sys._getframe(1).f_code.co_filename.startswith(PRODUCT)
        return slot.__get__(block)

    arrivals = [Arrival(own_tokens=context + offset, max_tokens=20) for offset in range(8)]
    with reporting(ring_bytes=1 << 20), monkeypatch.context() as patch:
        traffic = Traffic(
            Case(arrivals, windows=windows, spare_blocks=2000, longest=512, prefix_caching=windows == MAMBA)
        )
        calls = traffic.play()
        while len(traffic.batch_sizes) < 6:
            next(calls)
        patch.setattr(KVCacheBlock, "block_id", property(read, slot.__set__))
        while len(traffic.batch_sizes) < 14:
            next(calls)
        assert traffic.batch_sizes[-8:] == [8] * 8
        in_steps = reads[0]
        traffic.scheduler._preempt_request(traffic.scheduler.running.pop(), 0.0)
        return in_steps, reads[0] - in_steps


@pytest.mark.parametrize("windows", [FULL, MIXED, MAMBA], ids=str)
def test_the_blocks_that_we_read_do_not_grow_with_the_context(windows, monkeypatch):
    short, long = blocks_read(32, windows, monkeypatch), blocks_read(400, windows, monkeypatch)
    assert (short[0] > 0) == (windows != FULL)  # new blocks are in the scheduler's output, and freed ones are not
    assert long == short
