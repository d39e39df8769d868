"""The fold's stretches of speculation, on a scripted scheduler and on a simulated GPU."""

import pytest

from otel_llm_inference.journal import events
from otel_llm_inference.state.speculation import step_times
from support.folding import ENGINE
from support.paced import Paced
from support.simulated_gpu import Job, SimulatedGpu


def serve(fold, name, accepted):
    """A batch that prefills in a step of its own, as all of SGLang's do."""
    ids = [f"{name}{at}" for at in range(10)]
    for id in ids:
        fold.join(id)
    fold.run(prefills=dict.fromkeys(ids, 10))
    fold.run(48, meanwhile=lambda: fold.feed(events.DraftsVerified(ENGINE, 40, accepted)))
    fold.leave()


def test_a_change_in_acceptance_ends_a_stretch_and_each_counts_its_own_requests():
    fold = Paced()
    for name, accepted in ("a", 30), ("b", 30), ("c", 2):
        serve(fold, name, accepted)
    fold.wait(10)
    keys = "step.number", "speculation.requests", "speculation.decodes", "speculation.accepted_tokens"
    assert [[each[key] for key in keys] for each in fold.read().spans("speculation")] == [
        [2, 20, 960, 2880],
        [100, 10, 480, 96],
    ]


def test_a_stretch_is_sent_soon_after_the_engine_falls_idle():
    fold = Paced()
    serve(fold, "a", 2)
    fold.wait(1.5)
    assert [each["speculation.accepted_tokens"] for each in fold.read().spans("speculation")] == [96]


def priced(batch, earlier=()):
    """After earlier bursts of these sizes."""
    sizes = enumerate([*earlier, batch])
    jobs = [Job(f"r{burst}-{at}", 30 * burst, 20, 150) for burst, size in sizes for at in range(size)]
    gpu = SimulatedGpu(draft_tokens=4, slots=256).run(jobs)
    work = next(each.workload for each in gpu.seen.steps.values() if each.workload.decode_tokens == 5 * batch)
    truth = [gpu.curve.seconds([(tokens, work.context / batch)] * batch) * 1e9 for tokens in (5, 1)]
    return step_times(work, gpu.engine.slowdowns.cost), truth


@pytest.mark.parametrize("batch", [4, 200])
def test_a_batch_is_priced_with_and_without_its_drafts(batch):
    ours, truth = priced(batch, earlier=[2, 16, 50])
    assert ours == pytest.approx(truth, rel=0.1)


def test_there_is_no_price_far_below_the_smallest_step():
    assert priced(200)[0] is None
