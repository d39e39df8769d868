"""Which steps are slow, on scripted timelines, and which evidence names which cause."""

from collections import Counter

import pytest

from otel_llm_inference.journal import events
from otel_llm_inference.state.slowdowns import causes
from otel_llm_inference.state.slowdowns.evidence import Hindrances
from otel_llm_inference.state.slowdowns.slowdown import Slowdown
from support.folding import ENGINE
from support.paced import Paced

SECOND = 10**9


@pytest.fixture
def engine():
    warm = Paced()
    warm.join("a")
    warm.run(prefills={"a": 10})
    warm.run(30)
    return warm


def slowdowns(engine):
    return [
        (it["step.number"], it["slowdown.steps"], round(it["slowdown.lost_seconds"], 3))
        for it in engine.result().spans("slowdown")
    ]


def test_ten_steps_at_twice_the_time_are_one_span_and_all_of_it_is_the_requests_loss(engine):
    engine.run(10, 0.04)
    engine.run(10)
    assert slowdowns(engine) == [(32, 10, 0.2)]
    seen = engine.read()
    assert (seen.span("slowdown")["request.ids"], seen.span("request")["request.time.slowdown"]) == (["a"], 0.2)


def test_a_few_slow_steps_are_noise(engine):
    engine.run(3, 0.04)
    engine.run(10)
    assert slowdowns(engine) == []
    assert engine.read().span("request").get("request.time.slowdown") is None


def test_bursts_and_hiccups_that_lose_much_are_found(engine):
    for count in 5, 1:
        engine.run(count, 0.19)
        engine.run(10)
    assert slowdowns(engine) == [(32, 5, 0.85), (47, 1, 0.17)]


def test_a_slowdown_that_creeps_in_is_not_learnt(engine):
    for seconds in 0.027, 0.035, 0.046, 0.06, 0.08:
        engine.run(30, seconds)
    [(first, steps, _)] = slowdowns(engine)
    assert (first, steps) == (32, 150)


def test_a_stop_in_a_prefill_of_unknown_pace_is_not_blamed_on_its_prompt(engine):
    engine.exporter.launch.diagnosis.threads.time_halted = lambda *_: 3 * SECOND
    engine.join("innocent", 60_000)
    engine.run(seconds=3.34, prefills={"innocent": 60_000})
    victim = engine.result().span("request", {"request.id": "a"})
    assert (victim["request.time.slowdown"], victim["request.delayed_by.seconds"]) == (
        3,
        [pytest.approx(0.32, abs=1e-3)],
    )


def test_a_long_prefill_is_not_slow(engine):
    for name, tokens in ("b", 8000), ("c", 100), ("d", 30_000):
        engine.join(name, tokens)
        engine.run(seconds=0.02 + tokens / 5000, prefills={name: tokens})
        engine.run(5)
    assert slowdowns(engine) == []


def test_a_gap_counts_only_while_there_is_work_that_can_run(engine):
    engine.wait(12)
    engine.run(6)
    engine.feed(events.NothingScheduled(ENGINE))
    engine.wait(5)
    engine.run(6)
    engine.leave()
    engine.wait(9)
    engine.join("b")
    engine.run(6)
    assert slowdowns(engine) == [(32, 1, 12)]


def test_a_permanent_change_is_reported_once(engine):
    engine.run(1000, 0.1)
    [span] = engine.result().spans("slowdown")
    assert (span["slowdown.new_normal"], round(span.seconds)) == (True, 30)


def test_results_that_are_picked_up_in_pairs_do_not_become_the_pace():
    engine = Paced()
    engine.join("only")
    engine.run(100)
    for _ in range(20):
        engine.run(seconds=0.1), engine.run(seconds=0.0006)
    engine.run(100)
    [span] = engine.result().spans("slowdown")
    assert (span["slowdown.steps"], span["slowdown.lost_seconds"]) == (20, pytest.approx(20 * 0.08))


def test_a_prefill_that_ran_behind_a_slow_launch_does_not_become_the_pace(engine):
    for name in "wxyz":  # these show that its launches do not wait for the device
        engine.join(name, 100)
        for number in engine.launch(prefills={name: 100}), engine.launch():
            engine.wait(0.02)
            engine.pick_up(number)
    for name in "b", "c", "d":
        engine.join(name, 2000)
        prefill, held_up = engine.launch(prefills={name: 2000}), engine.launch(0.3)
        engine.pick_up(prefill)
        engine.wait(0.02)
        engine.pick_up(held_up)
        engine.run(6)
    engine.join("innocent", 3000)
    engine.run(seconds=0.17, prefills={"innocent": 3000})
    assert [(first, steps) for first, steps, _ in slowdowns(engine)] == [(41, 1), (49, 1), (57, 1)]


def stutter(engine, times):
    for _ in range(times):
        engine.run(6)
        engine.run(seconds=0.09)


def test_short_pauses_that_keep_coming_add_up(engine):
    stutter(engine, 20)
    assert slowdowns(engine) == [(38, 20, 1.4)]


def test_short_pauses_far_apart_are_noise(engine):
    for _ in range(20):
        engine.run(12)
        engine.run(seconds=0.09)
    assert slowdowns(engine) == []


def test_a_permanent_stutter_is_reported_once_and_hides_no_other_slowdown(engine):
    stutter(engine, 500)
    engine.run(10, 0.04)
    lasting, later = engine.result().spans("slowdown")
    assert (lasting["slowdown.new_normal"], later["slowdown.steps"]) == (True, 10)


def test_a_long_pause_in_a_run_is_a_slowdown_of_its_own(engine):
    engine.run(20, 0.05)
    engine.run(seconds=3.02)
    engine.run(30, 0.05)
    assert slowdowns(engine) == [(32, 20, 0.6), (52, 1, 3), (53, 30, 0.9)]


def servers_losses(engine):
    return [each["slowdown.lost_seconds"] for each in engine.result().spans("slowdown", {"slowdown.cause": "server"})]


@pytest.mark.parametrize(("steps", "seconds", "losses"), [(40, 0.07, [2]), (1, 2.02, [])])
def test_a_servers_pause_is_the_engines_only_if_a_step_paused_too(engine, steps, seconds, losses):
    engine.run(steps, seconds)
    engine.feed(events.LoopLagged(ENGINE, [2 * SECOND]), pid=2)
    engine.run(10)
    assert servers_losses(engine) == losses


@pytest.mark.parametrize(("lagging", "losses"), [(15, [0.9]), (5, [])])
def test_an_event_loop_that_mostly_lags_is_a_slowdown(engine, lagging, losses):
    engine.run(150)
    engine.feed(events.LoopLagged(ENGINE, [60_000_000] * lagging + [0] * (20 - lagging)), pid=2)
    assert servers_losses(engine) == losses


class Seen:
    """`stacks` are sampled during the worker's call, and `later` after it."""

    def __init__(self, pid=7, stacks=(), later=(), **hindrances):
        self.pid, self._hindrances = pid, Hindrances(**hindrances)
        self.gil_holds, self.wait_lines = [], None
        self.stacks = [(SECOND // 2, each) for each in stacks] + [(SECOND * 3 // 2, each) for each in later]

    def during(self, start, end):
        return self._hindrances


def slowdown(**fields):
    return Slowdown(1, 0, 2 * SECOND, lost=SECOND, calls=[(0, SECOND)], **fields)


BUSY, WAITING = (("app.py", 9, "sort_all"),), (("torch/cuda/__init__.py", 5, "synchronize"),)


@pytest.mark.parametrize(
    ("fields", "seen", "cause"),
    [
        ({"compiling": SECOND, "more_launching": SECOND}, Seen(run_queue=SECOND), "compile"),
        ({"more_outside": SECOND}, Seen(collections=(0, 0, SECOND)), "gc"),
        ({"more_outside": SECOND}, Seen(collections=(0, 0, SECOND // 4), later=[BUSY]), "host"),
        ({"more_outside": SECOND}, Seen(throttled=SECOND, run_queue=SECOND), "cpu_throttled"),
        ({"more_outside": SECOND}, Seen(run_queue=SECOND), "cpu_contention"),
        ({"device_wait": SECOND}, Seen(), "device"),
        ({"device_wait": SECOND, "steps": 300}, Seen(queued_share=0.1), "device"),
        ({"device_wait": SECOND, "steps": 300}, Seen(queued_share=0.3), "unknown"),
        ({"device_wait": SECOND, "steps": 20}, Seen(queued_share=0.3), "device"),
        ({"more_outside": SECOND, "steps": 300}, Seen(queued_share=0.3, later=[BUSY]), "unknown"),
        ({"more_outside": SECOND, "steps": 20}, Seen(queued_share=0.3, later=[BUSY]), "host"),
        ({}, Seen(), "unknown"),
        ({}, Seen(unseen=SECOND), "unknown"),
        ({"more_launching": SECOND}, Seen(stacks=[WAITING]), "device"),
        ({"more_launching": SECOND}, Seen(), "unknown"),
        ({"more_launching": SECOND}, Seen(stacks=[BUSY], on_cpu=0), "device"),
        ({"more_launching": SECOND}, Seen(stacks=[BUSY], on_cpu=SECOND), "host"),
        ({"more_launching": SECOND}, Seen(stacks=[BUSY], on_cpu=0, process_share=0.9), "host"),
        ({"more_launching": SECOND}, Seen(stacks=[BUSY], on_cpu=0, queued_share=0.75), "cpu_contention"),
        ({"more_launching": SECOND}, Seen(stacks=[BUSY], on_cpu=0, queued_share=0.4, process_share=0.15), "unknown"),
        ({"more_launching": SECOND}, Seen(stacks=[BUSY], on_cpu=SECOND, queued_share=0.4, process_share=0.6), "host"),
        ({"more_launching": SECOND, "shows_device_wait": True}, Seen(stacks=[BUSY], on_cpu=0), "host"),
        ({"more_launching": SECOND, "shows_device_wait": True}, Seen(later=[WAITING]), "host"),
        ({"more_launching": SECOND}, Seen(stacks=[WAITING], later=[BUSY]), "device"),
    ],
)
def test_a_cause_needs_evidence_for_half_of_the_loss(fields, seen, cause):
    assert causes.of_engine(slowdown(**fields), [seen], {}).name == cause


@pytest.mark.parametrize(("lost_in", "line"), [("more_launching", 9), ("more_outside", 4)])
def test_the_line_named_is_in_the_part_of_the_step_that_lost_the_time(lost_in, line):
    seen = Seen(stacks=[BUSY] * 3, later=[(("scheduler.py", 4, "update"),)] * 3)
    assert causes.of_engine(slowdown(**{lost_in: SECOND}), [seen], {}).frames[-1][1] == line


SPINNING = (("vllm/shm_broadcast.py", 208, "SpinCondition.wait"), ("vllm/distributed/utils.py", 46, "sched_yield"))


@pytest.mark.parametrize(
    ("waiting", "workers"),
    [(SPINNING, {0: 8}), ((("threading.py", 3, "Condition.wait"),), {0: 8}), (SPINNING, {0: 7, 1: 8})],
)
def test_a_line_that_waits_for_a_worker_is_never_the_one_named(waiting, workers):
    scheduler, worker = Seen(7, stacks=[waiting] * 9), Seen(8, stacks=[BUSY] * 3)
    cause = causes.of_engine(slowdown(more_launching=SECOND), [scheduler, worker], workers)
    assert (cause.pid, cause.frames[-1][2]) == (8, "sort_all")


POLLING = (("connector.py", 2, "load"), ("zmq/sugar/poll.py", 106, "Poller.poll"))


@pytest.mark.parametrize(
    ("stacks", "function"),
    [([BUSY] * 2, None), ([BUSY] * 3 + [SPINNING] * 30, None), ([BUSY] * 3 + [POLLING] * 30, "Poller.poll")],
)
def test_a_line_is_named_only_on_enough_of_its_process_samples(stacks, function):
    cause = causes.of_engine(slowdown(more_launching=SECOND), [Seen(stacks=stacks)], {})
    assert (cause.name, cause.frames[-1][2] if cause.frames else None) == ("host", function)


@pytest.mark.parametrize(("stacks", "cause"), [([BUSY], "host"), ([WAITING], "device"), ([], "unknown")])
def test_a_wait_for_a_worker_that_was_in_its_call_is_not_taken_for_the_device(stacks, cause):
    found = slowdown(device_wait=SECOND, rank_times=Counter({0: SECOND}), shows_device_wait=True)
    assert causes.of_engine(found, [Seen(7), Seen(8, stacks=stacks)], {0: 8}).name == cause


@pytest.mark.parametrize(
    ("fields", "slow"),
    [({"more_outside": SECOND}, 7), ({"more_launching": SECOND, "rank_times": Counter({0: 1, 1: SECOND})}, 9)],
)
@pytest.mark.parametrize("queued", [7, 8, 9])
def test_only_the_process_that_was_waited_for_can_have_lacked_a_core(fields, slow, queued):
    crowded = {"run_queue": SECOND, "queued_share": 0.6}
    threads = [Seen(pid, **(crowded if pid == queued else {})) for pid in (7, 8, 9)]
    cause = causes.of_engine(slowdown(shows_device_wait=True, **fields), threads, {0: 8, 1: 9})
    assert cause.name == ("cpu_contention" if queued == slow else "host")


@pytest.mark.parametrize(("stacks", "named"), [([BUSY], ("host", 1)), ([WAITING], ("device", None))])
def test_host_time_names_the_rank_whose_host_lags_and_never_a_gpu(stacks, named):
    found = slowdown(more_launching=SECOND, rank_times=Counter({0: SECOND // 10, 1: SECOND, 2: SECOND // 9}))
    cause = causes.of_engine(found, [Seen(stacks=stacks)], {})
    assert (cause.name, cause.rank) == named


COPYING = (("lora.py", 4, "prepare"),)


@pytest.mark.parametrize(
    ("usual", "stacks", "on_cpu", "cause"),
    [
        (COPYING, [COPYING] * 9, SECOND, "device"),
        (COPYING, [BUSY] * 9, SECOND, "host"),
        (COPYING, [BUSY] * 9, 0, "host"),
        ((), [COPYING] * 9, 0, "device"),
        ((), [COPYING] * 9, SECOND, "unknown"),
    ],
)
def test_where_launches_wait_the_line_at_which_they_usually_do_tells_device_from_host(usual, stacks, on_cpu, cause):
    seen = Seen(stacks=stacks, on_cpu=on_cpu)
    seen.wait_lines = Counter(usual * 20)
    found = slowdown(device_wait=SECOND, rank_times=Counter({0: SECOND}), shows_device_wait=True)
    assert causes.of_engine(found, [seen], {}).name == cause


@pytest.mark.parametrize(
    ("frames", "holds", "waited_ms", "steps", "cause"),
    [
        (BUSY, 40, 40, 20, "gil"),
        (BUSY, 40, 5, 100, "gil"),
        (BUSY, 40, 5, 6, "device"),  # so few waits for the GIL cannot have lost so much
        (BUSY, 3, 40, 20, "device"),
        (WAITING, 40, 40, 20, "device"),
    ],
)
def test_a_thread_that_keeps_the_gil_is_named_if_that_explains_the_loss(frames, holds, waited_ms, steps, cause):
    seen, gap = Seen(stacks=[WAITING] * 3, later=[WAITING] * 3), SECOND // 20
    seen.gil_holds = [
        (gap * (at + 1), events.GilHeld("saver", frames, gap * at, waited_ms * 10**6)) for at in range(holds)
    ]
    found = causes.of_engine(slowdown(device_wait=SECOND, steps=steps), [seen], {})
    assert (found.name, found.thread, found.frames) == (("gil", "saver", BUSY) if cause == "gil" else (cause, None, ()))


@pytest.mark.parametrize(("seconds_before", "cause"), [(0.2, "unknown"), (5, "device")])
def test_a_slowdown_too_short_to_sample_is_not_the_devices_just_after_a_thread_kept_the_gil(seconds_before, cause):
    seen, time = Seen(), -round(seconds_before * SECOND)
    seen.gil_holds = [(time, events.GilHeld("saver", BUSY, time - SECOND // 20, SECOND // 50))]
    assert causes.of_engine(slowdown(device_wait=SECOND), [seen], {}).name == cause


@pytest.mark.parametrize("slow_at_first", [0, 130])
def test_no_request_is_charged_for_a_slowdown_that_has_no_span(engine, slow_at_first):
    """Every fourth step is slow, which is too few for a slowdown unless a solid run of them came first."""
    engine.run(slow_at_first, 0.027)
    for _ in range(400):
        engine.run(1, 0.027)
        engine.run(3)
    lost = sum(seconds for *_, seconds in slowdowns(engine))
    assert engine.read().span("request").get("request.time.slowdown", 0) == pytest.approx(lost, abs=0.01)
    assert bool(lost) == bool(slow_at_first)


def test_a_slowdown_that_thins_out_keeps_its_span(engine):
    engine.run(130, 0.027)
    for _ in range(200):
        engine.run(1, 0.027)
        engine.run(3)
    assert slowdowns(engine) == [(32, 330, 2.31)]
