"""Real `generate()`, wasteful in three ways and then in none. Expected values are the model's and the program's."""

import os

import pytest

from support import recordings
from support.launching import PROGRAMS, RIG, Launch
from unit.report.reporting import data, explained, findings_by_name, missing, said

pytestmark = pytest.mark.engine
WASTES = {"no-kv-cache", "blocking-generate", "too-many-threads"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    program = "taskset", "-c", max(os.sched_getaffinity(0)), "python", PROGRAMS / "transformers_wasteful.py"
    command = ["otel-llm-inference", "run", "--out", "out", "--", *program]
    folder = tmp_path_factory.mktemp("waste")
    return Launch(folder, command, "transformers", {"PYTHONPATH": RIG}, launcher=False).finish()


def report_on(run, phase):
    return data(*run.result["phases"][phase], run.folder / "out")


def last_explained(run, phase):
    found = explained(report_on(run, phase)["requests"][-1]["id"], run.folder / "out")
    return " ".join([*found["explanation"], found["advice"]])


@pytest.mark.parametrize(
    ("phase", "names"),
    [
        ("healthy", set()),
        ("threads", {"too-many-threads"}),
        ("no cache", {"no-kv-cache"}),
        ("blocking", {"blocking-generate"}),
    ],
)
def test_each_waste_is_raised_only_where_it_happened(run, phase, names):
    findings = findings_by_name(report_on(run, phase))
    assert {name: findings[name]["severity"] for name in WASTES & findings.keys()} == dict.fromkeys(names, "warning")


def test_the_repeated_tokens_are_those_that_the_cache_spares_the_model(run):
    tokens = run.result["uncached"] - run.result["cached"]
    from_metrics = data(recordings.metrics_alone(run.folder / "out"))
    for found in report_on(run, "no cache"), from_metrics:
        assert not missing(said(findings_by_name(found)["no-kv-cache"]), f"{tokens:,}", "use_cache=True")
    assert not missing(last_explained(run, "no cache"), f"{tokens // 2:,}", "use_cache=True")


def test_threads_and_cores_are_named_and_the_advice_saves_cpu_time(run):
    finding = findings_by_name(report_on(run, "threads"))["too-many-threads"]
    for text in said(finding), last_explained(run, "threads"):
        assert not missing(text, "64 threads", "1 core", "affinity", "OMP_NUM_THREADS=1")
    assert run.result["uncrowded"] < 0.85 * run.result["crowded"]


def test_a_blocking_call_is_told_to_batch_continuously(run):
    finding = findings_by_name(report_on(run, "blocking"))["blocking-generate"]
    assert not missing(said(finding), "3", "transformers_wasteful.py", "continuous batching")
