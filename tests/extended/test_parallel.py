"""vLLM's own processes: two data-parallel engines, each with two tensor-parallel workers."""

import pytest

from extended import ranks

pytestmark = pytest.mark.engine
PLACES = [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    arguments = {"tensor_parallel_size": 2, "data_parallel_size": 2, "distributed_executor_backend": "mp"}
    variables = {"OTEL_LLM_INFERENCE_STEP_SPANS": "all"}
    return ranks.launch(tmp_path_factory.mktemp("parallel"), arguments, variables=variables)


def test_tokens_count_once(run):
    ranks.check_tokens_count_once(run, engines=2)


def test_every_rank_reports_in_one_startup(run):
    ranks.check_ranks_report_in_one_startup(run, PLACES)
    root = run.telemetry.span("startup")
    assert (root.get("ranks.silent"), root.get("ranks.remote")) == (None, None)


def test_the_slowest_rank_shows_though_the_scheduler_does_not_wait_for_it(run):
    for engine in 0, 1:
        ranks.check_the_slow_rank_shows(run, engine)
    assert not run.telemetry.spans("step.rank")
