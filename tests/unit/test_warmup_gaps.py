"""A gap in warm-up is a warning only once traffic reaches it. The sizes are those of a stock vLLM on an H100."""

import pytest

from otel_llm_inference.journal import events
from support.folding import ENGINE, Fold
from unit.report.reporting import data, point, span, write

STOCK = events.WarmupLeftGap(ENGINE, "full", "batch", 512, 1024)


def after_steps(*sizes):
    fold = Fold()
    fold.feed(STOCK)
    for size in sizes:
        fold.step(size)
    return fold


def counts(fold):
    return {each["warmup.gap.reach"]: each.value for each in fold.read().points("warmup.gap.steps")}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [((3, 460), {}), ((461, 512), {"near": 2}), ((3, 500, 513, 1024), {"near": 1, "beyond": 2})],
)
def test_steps_are_counted_and_logged_only_near_the_largest_bucket(caplog, sizes, expected):
    assert counts(after_steps(*sizes)) == expected
    assert sum(STOCK.in_words in each.message for each in caplog.records) == len(expected)


def test_a_long_prefill_is_not_in_a_gap():
    fold = after_steps()
    fold.feed(events.WarmupLeftGap(ENGINE, "piecewise", "tokens", 512, 1024))
    fold.feed(events.StepScheduled(ENGINE, 1, 3, ["a", "b", "c"], [], 8000, 2, 0, {"a": 8000}))
    fold.feed(events.StepExecuted(ENGINE, 1, 0, fold.now, fold.now + 1, None), events.StepCompleted(ENGINE, 1, 3))
    assert fold.read().samples("step.duration") == 1
    assert counts(fold) == {}


@pytest.mark.parametrize(("steps", "names"), [(0, []), (2, ["warmup-gap"])])
def test_the_report_warns_only_of_a_gap_that_was_reached(tmp_path, steps, names):
    warmup = span("warmup", 0, 1, {"warmup.gaps": [STOCK.in_words]})
    reached = point("warmup.gap.steps", steps, {"warmup.gap": STOCK.in_words, "warmup.gap.reach": "near"})
    findings = data(write(tmp_path, warmup, point("step.requests", 27, count=9), reached))["findings"]
    assert [each["name"] for each in findings] == names
