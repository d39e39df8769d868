"""vLLM on Ray clusters that were started beforehand and know nothing of us."""

import pytest

from extended import ranks
from extended.ray_cluster import cluster

pytestmark = pytest.mark.engine
SECRET = "not-for-rays-logs"
VARIABLES = {
    "OTEL_LLM_INFERENCE_STEP_SPANS": "all",
    "OTEL_EXPORTER_OTLP_HEADERS": f"authorization={SECRET}",
    "OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=head",
}


def launch(folder, arguments, devices, environment="vllm-ray", variables=None, **node):
    arguments = {"distributed_executor_backend": "ray", "tensor_parallel_size": 2, **arguments}
    with cluster(environment, devices, **node) as ray:
        run = ranks.launch(folder, arguments, environment, VARIABLES | ray.variables | (variables or {}))
        run.ray_logs = ray.logs()
    return run


class TestEnginesAndWorkersAsActors:
    """An engine's actor gets only some variables, and both kinds load their plugins while they are being built."""

    PLACES = ((0, 0), (0, 1), (1, 0), (1, 1))

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        arguments = {"data_parallel_size": 2, "data_parallel_backend": "ray", "data_parallel_size_local": 2}
        return launch(tmp_path_factory.mktemp("actors"), arguments, devices=4)

    def test_tokens_count_once(self, run):
        ranks.check_tokens_count_once(run, engines=2)

    def test_every_rank_reports_in_one_startup(self, run):
        ranks.check_ranks_report_in_one_startup(run, self.PLACES)
        assert len(run.telemetry.spans("scheduler.init")) == 2
        assert run.telemetry.span("startup").get("ranks.silent") is None

    def test_the_slowest_rank_shows(self, run):
        for engine in 0, 1:
            ranks.check_the_slow_rank_shows(run, engine)

    def test_vllm_is_not_upset_and_no_header_is_logged(self, run):
        ranks.check_vllm_is_not_upset(run, self.PLACES)
        shown_by_ray = ranks.truth(run, 0, 0)["runtime_env"]
        assert "OTEL_EXPORTER_OTLP_ENDPOINT" in shown_by_ray
        assert "RayWorkerProc" in run.ray_logs
        assert SECRET not in shown_by_ray + run.output + run.ray_logs


class TestWorkersThatCannotSeeTheLaunch:
    """As on another host: the node has a host name of its own, and an empty folder where the journals are."""

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("hidden")
        (folder / "journals").mkdir()
        script = f'hostname other-host && mount -t tmpfs -o mode=700 none {folder}/journals && exec "$@"'
        return launch(
            folder, {}, 2, prefix=["unshare", "--map-root-user", "--mount", "--uts", "sh", "-c", script, "sh"]
        )

    def test_tokens_count_once(self, run):
        ranks.check_tokens_count_once(run, engines=1)

    def test_every_rank_reports_in_one_startup(self, run):
        ranks.check_ranks_report_in_one_startup(run, [(0, 0), (0, 1)])

    def test_they_share_a_reporter_with_its_own_identity(self, run):
        first, second = (span.resource for span in run.telemetry.spans("model.load"))
        assert first == second
        assert first["service.instance.id"] == "head@other-host"
        assert run.telemetry.span("startup").resource["service.instance.id"] == "head"

    def test_their_parts_are_under_each_step_and_show_the_slow_rank(self, run):
        for step in run.telemetry.spans("step"):
            parts = {part["rank"]: part for part in run.telemetry.children(step, "step.rank")}
            assert [parts[rank]["step.number"] for rank in (0, 1)] == [step["step.number"]] * 2
        slow = run.telemetry.span("step.rank", {"step.number": 30, "rank": 1})
        assert slow.seconds >= 0.3
        assert slow["step.kept"] == "outlier"


def test_the_compiled_graph_executor_of_an_earlier_release(tmp_path):
    variables = {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0", "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE": "shm"}
    run = launch(tmp_path, {}, 2, "vllm-cpu-ray", variables)
    assert "RayWorkerWrapper" in run.output
    ranks.check_tokens_count_once(run, engines=1)
    ranks.check_ranks_report_in_one_startup(run, [(0, 0), (0, 1)])
    ranks.check_the_slow_rank_shows(run, is_awaited=True)  # Ray reads all of a graph's outputs before it gives one
    assert run.telemetry.span("startup").get("ranks.silent") is None
    assert SECRET not in run.output + run.ray_logs


def test_ranks_that_load_no_plugin_of_ours_are_named(tmp_path):
    run = launch(tmp_path, {}, 2, own_variables={"VLLM_PLUGINS": "rig"})
    ranks.check_tokens_count_once(run, engines=1)
    assert run.telemetry.span("startup")["ranks.silent"] == ["rank 0", "rank 1"]
    assert sum("WARNING" in line and "No telemetry from rank 0, rank 1" in line for line in run.log) == 1
