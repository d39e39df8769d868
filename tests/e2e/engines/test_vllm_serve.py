"""`vllm serve` with two tensor-parallel workers and the simple CPU offload connector, ended by SIGTERM."""

import json
import re
import signal
import urllib.request

import pytest

from support.launching import Launch, free_port
from support.rig.rig_engine import model_with_tokenizer

pytestmark = pytest.mark.engine
TRACE, PARENT = "12" * 16, "34" * 8
MESSAGES = [{"role": "user", "content": "w7 w8"}]
# Name -> the path, the body, the operation, and how many requests the server makes of it.
ENDPOINTS = {
    "prompts-1": ("completions", {"prompt": ["w7", "w8"], "max_tokens": 2, "stream": True}, "text_completion", 2),
    "talk": ("chat/completions", {"messages": MESSAGES, "max_tokens": 2}, "chat", 1),
    "flow": ("chat/completions", {"messages": MESSAGES, "max_tokens": 2, "stream": True}, "chat", 1),
    "batch": ("chat/completions/batch", {"messages": [MESSAGES] * 2, "max_tokens": 2}, "chat", 2),
    "turns": ("responses", {"input": "w7", "max_output_tokens": 2, "stream": True}, "chat", 1),
}
SUB_REQUESTS = sum(count for *_, count in ENDPOINTS.values())


def post(port, name, path, body, headers=None):
    headers = {"Content-Type": "application/json", "X-Request-Id": name, **(headers or {})}
    url = f"http://127.0.0.1:{port}/v1/{path}"
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))


def complete(port, name, words, headers=None, **options):
    body = {"prompt": "w7 " * words, "max_tokens": 6, "ignore_eos": True, **options}
    return post(port, name, "completions", body, headers)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("serve"), free_port()
    options = json.dumps({"truth": str(folder), "buckets": [2], "step_ms": 5})
    connector = {"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"cpu_bytes_to_use": 1 << 23}
    command = ["vllm", "serve", model_with_tokenizer(folder)["model"], "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float32", "--enforce-eager", "--block-size", 32, "--max-model-len", 4096]
    command += ["--tensor-parallel-size", 2, "--distributed-executor-backend", "mp", "--additional-config", options]
    command += ["--num-gpu-blocks-override", 200, "--kv-transfer-config", json.dumps(connector)]
    command += ["--shutdown-timeout", 20]  # else vLLM may kill its workers before they have saved their truth
    with Launch(folder, command, "vllm") as run:
        run.wait_for_server(port)
        run.answers = {
            name: json.load(complete(port, name, words, headers))
            for name, words, headers in [
                ("traced", 70, {"traceparent": f"00-{TRACE}-{PARENT}-01"}),
                ("unsampled", 10, {"traceparent": f"00-{'56' * 16}-{PARENT}-00"}),
                ("plain", 10, {}),
            ]
        }
        run.ids = {
            name: re.search(r'"id": ?"(.+?)"', post(port, name, path, body).read().decode())[1]
            for name, (path, body, *_) in ENDPOINTS.items()
        }
        with complete(port, "dropped", 10, max_tokens=4000, stream=True) as stream:
            stream.readline()
        run.wait_for(lambda: len(run.telemetry.spans("request")) == 3 + SUB_REQUESTS, "the aborted request")
        run.process.send_signal(signal.SIGTERM)
        return run.finish()


def request(run, name):
    [span] = [span for span in run.telemetry.spans("request") if name in span["gen_ai.response.id"]]
    return span


def test_processes_have_the_roles_that_vllm_logs_them_under(run):
    roles = {"APIServer": "api_server", "EngineCore": "engine_core", "Worker": "worker"}
    logged = {int(pid): roles[name] for name, pid in re.findall(rf"\(({'|'.join(roles)})\S* pid=(\d+)\)", run.output)}
    seen = {(span["process.pid"], span["role"]) for span in run.telemetry.all_spans if span.get("role")}
    assert sorted(seen) == sorted(logged.items())
    assert len(seen) == 4


def test_every_rank_is_in_the_one_startup_trace(run):
    root = run.telemetry.span("startup")
    for name in "model.load", "kv_cache.init", "warmup":
        spans = run.telemetry.spans(name)
        assert sorted(span["rank"] for span in spans) == [0, 1]
        assert all(root in run.telemetry.ancestors(span) for span in spans)


def test_a_request_joins_its_traceparent_and_follows_its_sampling(run):
    traced = request(run, "traced")
    assert (traced.trace_id, traced.parent_id) == (TRACE, PARENT)
    assert not request(run, "plain").parent_id
    assert "56" * 16 not in {span.trace_id for span in run.telemetry.all_spans}
    assert run.telemetry.samples("gen_ai.server.request.duration") == 4 + SUB_REQUESTS


def test_a_request_has_the_id_and_usage_that_the_client_saw(run):
    answer, span = run.answers["traced"], request(run, "traced")
    assert span["gen_ai.response.id"] == answer["id"]
    assert span["gen_ai.usage.input_tokens"] == answer["usage"]["prompt_tokens"]
    assert span["gen_ai.usage.output_tokens"] == answer["usage"]["completion_tokens"]


@pytest.mark.parametrize("name", ENDPOINTS)
def test_each_endpoints_requests_have_its_response_id_and_operation(run, name):
    *_, operation, count = ENDPOINTS[name]
    spans = run.telemetry.spans("request", {"gen_ai.response.id": run.ids[name]})
    assert [span["gen_ai.operation.name"] for span in spans] == [operation] * count


def test_chats_are_apart_in_the_metrics(run):
    chats = sum(count for *_, operation, count in ENDPOINTS.values() if operation == "chat")
    assert run.telemetry.samples("gen_ai.server.time_to_first_token", {"gen_ai.operation.name": "chat"}) == chats


def test_a_client_that_hangs_up_leaves_an_aborted_request(run):
    assert request(run, "dropped")["gen_ai.response.finish_reasons"] == ["abort"]


def test_steps_count_once_and_compiles_on_every_rank(run):
    assert run.telemetry.samples("step.duration") == len(run.truth(0)["batches"])
    assert run.telemetry.total("compiles") == len(run.truth(0)["compiles"] + run.truth(1)["compiles"])


def test_the_simple_connectors_copies(run):
    assert run.telemetry.total("kv_cache.io", {"direction": "to_host"}) == run.truth()["stored"] > 0
    assert request(run, "traced")["request.host_blocks.peak"] == 70 // 32
