"""The cost model on a simulated GPU: how well it predicts, what it leaves alone and what it finds."""

import random
import statistics
from collections import Counter

import pytest

from otel_llm_inference.report.model import cost_curve
from otel_llm_inference.report.model.telemetry import Attributes
from otel_llm_inference.schema import attr
from otel_llm_inference.state.cost import model
from otel_llm_inference.state.cost.curve import terms_of
from otel_llm_inference.state.cost.least_squares import dot, solve_non_negative
from otel_llm_inference.state.cost.model import CostModel
from otel_llm_inference.state.steps.workload import Workload
from support.paced import Paced
from support.rig.gpu_curve import CURVES
from support.simulated_gpu import SECOND, Job, SimulatedGpu, chat

SCORERS = [Job(f"scorer-{at}", 12, 30, 60, logprobs=20) for at in range(8)]
HEALTHY = {
    "dense": lambda: SimulatedGpu().run(chat(3, 40)),
    "past the largest graph": lambda: SimulatedGpu(budget=2048).run(chat(45, 14, prompt=60)),
    "padding that is not told": lambda: SimulatedGpu(tells_padding=False, budget=2048).run(chat(8, 20)),
    "a small model": lambda: SimulatedGpu(CURVES["1b"]).run(chat(15, 6, seed=3, prompt=400)),
    "draft tokens": lambda: SimulatedGpu(draft_tokens=3).run(chat(3, 30)),
    "images": lambda: SimulatedGpu().run(chat(3, 40, images=0.3)),
    "logprobs": lambda: SimulatedGpu().run(chat(2, 25) + SCORERS),
}


@pytest.fixture(scope="module")
def runs():
    return {name: run() for name, run in HEALTHY.items()}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_engine_has_no_slowdown_and_its_interference_is_right(runs, name):
    gpu = runs[name]
    assert gpu.seen.slowdowns == []
    assert gpu.seen.part("interference") == pytest.approx(gpu.true_interference.total(), rel=0.1)


@pytest.mark.parametrize("name", ["dense", "padding that is not told", "draft tokens", "images"])
def test_the_median_error_with_two_percent_of_noise(runs, name):
    decode, others = runs[name].errors()
    assert (statistics.median(decode) < 0.02, statistics.median(others) < 0.05) == (True, True)


def test_an_image_is_its_own_requests_prefill_and_its_culprits_work():
    jobs = [*chat(3, 20, images=0.3), Job("victim", 30, 100, 100), Job("photo", 30.5, 2100, 5, image_tokens=2000)]
    seen = SimulatedGpu().run(jobs).seen
    photo, (culprit, (part, lost, _)) = seen.requests["photo"].account, seen.requests["victim"].account.delayed_by[0]
    text_seconds, image_seconds = CURVES["8b"].seconds([(2100, 0)]), 0.018 * 2 + 6.4e-9 * 2000**2
    assert photo.parts["prefill"] / SECOND == pytest.approx(text_seconds + image_seconds, rel=0.1)
    assert (culprit.id, part) == ("photo", "interference")
    assert culprit.work["encoder"] / SECOND == pytest.approx(image_seconds, rel=0.25)
    assert lost == pytest.approx(sum(culprit.work.values()))


def test_logprobs_delay_the_others_and_not_the_samples_that_ask_for_them(runs):
    gpu = runs["logprobs"]
    [(worst, lost)] = gpu.true_interference.most_common(1)
    victim, scorer = gpu.seen.requests[worst].account, gpu.seen.requests["scorer-0"].account
    assert victim.parts["interference"] == pytest.approx(lost, rel=0.1)
    assert {(each.id[:6], each.main_work) for each, _ in victim.delayed_by} == {("scorer", "logprobs")}
    assert not any(each.id.startswith("scorer") and cost.nanoseconds > SECOND / 10 for each, cost in scorer.delayed_by)
    assert scorer.parts["decode"] > 59 * 8 * 0.012 * SECOND


def test_an_option_that_costs_nothing_is_not_blamed():
    scorers = [Job(f"scorer-{at}", 2 + at, 30, 200, logprobs=5) for at in range(8)]
    seen = SimulatedGpu(logprobs_ms=0).run([Job("victim", 0, 30, 1000), *scorers]).seen
    assert sum(each.account.culprit.sampling_time for each in seen.requests.values()) < 0.01 * SECOND


def test_contexts_that_grow_together_are_no_slowdown():
    assert SimulatedGpu().run([Job(f"r{at}", 0, 50, 1500) for at in range(200)]).seen.slowdowns == []


@pytest.mark.parametrize("rate", [1, 7])
def test_a_slowdown_of_three_tenths_is_found_if_it_lasts(rate):
    gpu = SimulatedGpu(slower=lambda seconds: 1.3 if 20 < seconds < 28 or 14 < seconds < 15 else 1)
    [(found, cause)] = gpu.run([Job("always", 0, 100, 2500), *chat(rate, 32)]).seen.slowdowns
    assert (found.start / SECOND - 1, found.end / SECOND - 1) == pytest.approx((20, 28), abs=0.5)
    assert (found.lost / SECOND, cause.name) == (pytest.approx(8 * 0.3 / 1.3, rel=0.15), "device")
    assert gpu.seen.requests["always"].account.parts["slowdown"] == pytest.approx(found.lost, rel=0.01)


def short_requests(every, outputs):
    return [Job(f"r{at}", at * every, 50, outputs) for at in range(round(60 / every))]


@pytest.mark.parametrize(("every", "outputs", "factor"), [(0.25, 5, 1.3), (2, 40, 1.3), (0.5, 4, 2)])
def test_a_lasting_slowdown_is_found_though_the_engine_rests_between_requests(every, outputs, factor):
    gpu = SimulatedGpu(slower=lambda seconds: factor if 19.9 < seconds < 45.9 else 1)
    slowed = sum(gpu.run(short_requests(every, outputs)).true_times.values())
    [(found, cause)] = gpu.seen.slowdowns
    truth = slowed - sum(SimulatedGpu().run(short_requests(every, outputs)).true_times.values())
    assert (found.start / SECOND - 1, found.end / SECOND - 1) == pytest.approx((20, 45), abs=1)
    assert (found.lost, cause.name) == (pytest.approx(truth, rel=0.1), "device")


def test_slow_steps_with_long_rests_between_them_do_not_add_up():
    jobs = [Job("first", 0, 50, 300), *(Job(f"r{at}", 12 * at, 50, 40) for at in range(1, 12))]
    assert SimulatedGpu(slower=lambda seconds: 1.3 if seconds > 11 else 1).run(jobs).seen.slowdowns == []


def test_a_noisy_host_has_no_mild_slowdowns():
    chance = random.Random(1)
    paces = [chance.uniform(0.9, 1.15) for _ in range(100)]
    assert (
        SimulatedGpu(noise=0.08, slower=lambda seconds: paces[int(seconds / 4)]).run(chat(1, 60)).seen.slowdowns == []
    )


def work_of(rows):
    prefills = [(now, before) for now, before in rows if now > 1]
    tokens, pairs = sum(now for now, _ in prefills), sum(now * (before + now // 2) for now, before in prefills)
    contexts = sum(map(sum, rows)), sum(map(sum, prefills))
    return Workload(tokens, len(rows) - len(prefills), contexts[0], pairs, len(rows), len(prefills), contexts[1])


def test_it_extrapolates_and_says_so(runs):
    cost = runs["dense"].engine.slowdowns.cost
    for rows in [(1, 3000)] * 200, [(8192, 100_000)]:
        expected, true = cost.expect(work_of(rows)), CURVES["8b"].seconds(rows) * SECOND
        assert expected.usual == pytest.approx(true, rel=0.2)
        assert (expected.is_known, true < expected.longest) == (False, True)
    assert cost.expect(Workload(0, 4, 4000, 0, 4, extras=(("logprobs", 1),))) is None


def test_mistimed_steps_do_not_bend_the_curve():
    chance, cost = random.Random(1), CostModel()
    for at in range(600):
        rows = [(1, chance.randint(100, 2000))] * chance.randint(1, 30) + [(chance.randint(2, 2000), 0)] * (at % 2)
        factor = chance.choice([0.1, 10]) if at % 11 == 0 else 1
        cost.learn(work := work_of(rows), round(CURVES["8b"].seconds(rows) * SECOND * factor), cost.expect(work))
    for rows in [(1, 1000)] * 10, [(1, 1000), (1500, 0)], [(300, 0)]:
        fitted = cost.final_curve().time(work_of(rows).padded_tokens, terms_of(work_of(rows)))
        assert fitted == pytest.approx(CURVES["8b"].seconds(rows) * SECOND, rel=0.1)


def test_one_mistimed_step_is_not_the_measure_of_the_smallest_batch():
    cost = CostModel()
    for size, factor in [(1, 0.4), *[(2 + at % 12, 1) for at in range(200)]]:
        rows = [(1, 500)] * size
        cost.learn(work := work_of(rows), round(CURVES["8b"].seconds(rows) * SECOND * factor), cost.expect(work))
    assert cost.expect(work_of([(1, 500)])).upper > 0.95 * CURVES["8b"].seconds([(1, 500)]) * SECOND


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(model, "MAX_POOLS", 20)
    cost = CostModel()
    for size in range(1, 200):
        cost.learn(work_of([(1, 50 * size)] * size), 10**7 + size, None)
    assert len(cost._pools) == 20


def test_an_engine_that_becomes_faster_is_learnt_anew():
    engine = Paced()
    engine.join("only")
    for count, seconds in (100, 0.04), (200, 0.02), (20, 0.04):
        engine.run(count, seconds)
    assert engine.result().span("slowdown")["slowdown.steps"] == 20


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_finds_the_best_coefficients_that_are_not_negative(seed):
    chance = random.Random(seed)
    columns, values = [[chance.random() for _ in range(12)] for _ in range(8)], [chance.random() for _ in range(12)]
    gram, moments = [[dot(a, b) for b in columns] for a in columns], [dot(each, values) for each in columns]
    found = solve_non_negative(gram, moments)
    slopes = [dot(row, found) - moment for row, moment in zip(gram, moments, strict=True)]
    assert Counter(
        abs(slope) < 1e-9 if each > 0 else slope > -1e-9 for each, slope in zip(found, slopes, strict=True)
    ) == {True: 8}


def test_its_span_gives_the_curve_back():
    engine = Paced()
    engine.join("only")
    engine.run(120)
    for at, tokens in enumerate([200, 400, 800] * 3):
        engine.join(f"r{at}", tokens)
        engine.run(seconds=0.02 + tokens / 10_000, prefills={f"r{at}": tokens})
        engine.leave(f"r{at}")
    engine.leave()
    engine.exporter.close(engine.now)
    span = engine.read().span("cost_model")
    span.attributes = Attributes({key: tuple(it) if type(it) is list else it for key, it in span.attributes.items()})
    span.is_cut = False
    work = work_of([(1, 130), (600, 0)])
    assert cost_curve.of(span).time(work.padded_tokens, terms_of(work)) == pytest.approx(0.08 * SECOND, rel=0.02)
    span.attributes[attr.COST_TOKENS] = span.attributes[attr.COST_TOKENS][::-1]
    assert cost_curve.of(span) is None


def test_a_run_that_was_mostly_slowed_still_sends_its_usual_pace():
    engine = Paced()
    engine.join("only")
    engine.run(50, seconds=0.02)
    engine.run(100, seconds=0.06)
    engine.leave()
    engine.exporter.close(engine.now)
    found = engine.read().span("cost_model").attributes
    assert (found[attr.COST_STEPS], found[attr.COST_SECONDS][0]) == pytest.approx((50, 0.02), rel=0.1)


def test_a_steps_cost_has_the_gap_before_it():
    engine = Paced()
    engine.join("only")
    for _ in range(120):
        engine.run(seconds=0.02)
        engine.wait(0.005)
    engine.leave()
    engine.exporter.close(engine.now)
    assert engine.read().span("cost_model")[attr.COST_SECONDS][0] == pytest.approx(0.025, rel=0.02)
