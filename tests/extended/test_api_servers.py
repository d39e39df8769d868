"""`vllm serve --data-parallel-size 2`, which starts two API servers. Expected values are the client's."""

import pytest

from support.vllm_server import Server

pytestmark = pytest.mark.engine
PROMPTS = 40


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = "--data-parallel-size", 2, "--middleware", "rig_middleware.Blocking"
    with Server(tmp_path_factory.mktemp("servers"), {"step_ms": 10, "is_async": True}, *flags) as run:
        run.wait_for(lambda: run.output.count("Application startup complete") == 2, "both servers")
        run.client = run.bench(PROMPTS, 20)
        run.blocked = run.stream("blocked", **{"X-Block": "2"})
        run.stop()
        return run.finish()


def test_each_request_is_counted_once(run):
    count = run.client["completed"] + 1
    assert run.telemetry.samples("gen_ai.server.request.duration") == len(run.telemetry.spans("request")) == count
    assert run.telemetry.total("tokens", {"token.type": "output"}) == run.client["total_output_tokens"] + 20


def test_a_request_has_its_servers_time_and_its_schedulers(run):
    span = run.request("blocked")
    assert span["request.time_to_first_token"] == pytest.approx(run.blocked[0], rel=0.1)
    assert span["request.device_blocks.peak"] == 1


def test_a_benchmarks_random_prompts_have_not_diverged(run):
    """They count up through the vocabulary from random places, so many overlap."""
    assert not run.telemetry.points("kv_cache.misses", {"miss.cause": "diverged"})


def test_there_is_one_startup_and_no_crash(run):
    assert (len(run.telemetry.spans("startup")), run.telemetry.spans("crash")) == (1, [])
