"""Real transformers, oldest and newest, through the launcher: a script, and then its own server."""

import hashlib
import http.client
import json
import signal
import time
from contextlib import suppress

import pytest

from support.launching import CHECKOUT, PROGRAMS, RIG, Launch, free_port, programs_of

pytestmark = pytest.mark.engine
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "USE_HUB_KERNELS": "0", "OMP_NUM_THREADS": "1"}
TRACE = "ab" * 16
BODY_SECONDS = 0.23
PROGRAM = PROGRAMS / "transformers_offline.py"


@pytest.fixture(scope="module", params=["transformers", "transformers-oldest"])
def environment(request):
    return request.param


def run_program(folder, environment, launcher):
    return Launch(folder, ["python", PROGRAM], environment, OFFLINE, launcher).finish()


def check_against_uninstrumented(result, folder, environment):
    """That run has none of our code in it, so its result is kept until its program or packages change."""
    inputs = PROGRAM, RIG / "rig_transformers.py", CHECKOUT / f"requirements/{environment}.txt"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    kept = programs_of(environment).parent / f"uninstrumented-{digest[:16]}.json"
    if not kept.exists() or kept.read_text() != json.dumps(result):
        kept.write_text(json.dumps(run_program(folder, environment, launcher=False).result))
    assert result == json.loads(kept.read_text())


@pytest.fixture(scope="module")
def run(environment, tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("script"), environment, launcher=True)


def test_tokens_graphs_and_recompiles_equal_an_uninstrumented_run(run, environment, tmp_path):
    check_against_uninstrumented(run.result, tmp_path, environment)
    assert set(run.result["graphs"]) == {"batching", "generate", "beams"}


def test_start_up_is_one_trace(run):
    seen = run.telemetry
    startup = seen.span("startup")
    parts = [span.name.removeprefix("llm_inference.") for span in sorted(seen.children(startup), key=lambda s: s.start)]
    assert parts == ["imports", "model.load", "kv_cache.init", "scheduler.init", "warmup"]
    assert (startup["engine.name"], startup["gen_ai.request.model"], startup.error) == ("transformers", "tiny", None)
    cache = seen.span("kv_cache.init")
    assert [cache[f"kv_cache.{key}"] for key in ("blocks", "block_size", "bytes")] == [14, 8, 14 * 1024]
    assert cache["kv_cache.layout"] == ["(112, 2, 2, 8) float32"]
    assert seen.span("scheduler.init")["kv_cache.host_blocks"] == 3
    phase = seen.span("warmup.phase", {"phase": "prefill"})
    assert phase["batch.tokens"] == 96
    assert {each["stage"] for each in seen.children(phase, "compile")} == {"warmup"}


def test_late_compiles_name_their_requests(run):
    seen = run.telemetry
    late = seen.spans("compile", {"stage": "serving", "engine.index": 0})
    assert late[0]["request.ids"] == sorted(run.result["batching"])
    assert "llm_inference.step" in [span.name for span in seen.ancestors(late[0])]
    assert seen.span("request", {"request.id": "req_0"})["request.compile_wait_seconds"] > 0
    in_generate = [(each["step.number"], each["request.ids"]) for each in seen.spans("compile", {"engine.index": 1})]
    assert in_generate[:2] == [(2, ["gen_0_0", "gen_0_1"]), (11, ["gen_2_0"])]
    assert not seen.points("step.duration", {"engine.name": "torch"})


def test_requests_join_their_callers_trace_and_swaps_differ_from_resets(run):
    seen = run.telemetry
    requests = seen.children(seen.span("caller"), "request")
    assert {each["request.id"]: each["gen_ai.usage.output_tokens"] for each in requests} == {
        id: len(tokens) for id, tokens in run.result["batching"].items()
    }
    swap, reset = (seen.span("preemption", {"preemption.mode": mode}) for mode in ("swap", "recompute"))
    swapped = seen.span("request", {"request.id": swap["request.id"]})
    assert (swapped["request.host_blocks.peak"], swapped["request.recomputed_tokens"]) == (3, 0)
    assert [seen.total("kv_cache.io", {"direction": way}) for way in ("to_host", "to_device")] == [3, 3]
    assert seen.span("request", {"request.id": reset["request.id"]})["request.recomputed_tokens"] > 0


def send(port, id, path="chat/completions", **body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    headers = {"x-request-id": id, "traceparent": f"00-{TRACE}-{'cd' * 8}-01", "content-type": "application/json"}
    chat = {} if "prompt" in body else {"messages": [{"role": "user", "content": "w3 w4 w5"}]}
    connection.request("POST", f"/v1/{path}", json.dumps({"model": "tiny", "max_tokens": 4, **chat, **body}), headers)
    return connection.getresponse()


def ask(port, id, path="chat/completions", status=200, **body):
    response = send(port, id, path, **body)
    assert response.status == status, response.read()
    return response.read()


def ask_slowly(port, id):
    """The server has the request's head for a while before its body. Return how long the answer took."""

    def body():
        yield b"{"
        is_up(port)  # The server has read what came before this.
        time.sleep(BODY_SECONDS)
        yield json.dumps({"model": "tiny", "max_tokens": 4, "prompt": "w3 w4"})[1:].encode()

    connection, began = http.client.HTTPConnection("127.0.0.1", port, timeout=300), time.monotonic()
    connection.request("POST", "/v1/completions", body(), {"x-request-id": id, "content-type": "application/json"})
    connection.getresponse().read()
    return time.monotonic() - began


def is_up(port):
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


BATCHING = ["--continuous-batching", "--cb-num-blocks", "8", "--cb-max-batch-tokens", "32"]


@pytest.mark.parametrize("flags", [BATCHING, []], ids=["continuous batching", "generate"])
def test_the_server_passes_on_the_clients_id_and_trace(run, environment, tmp_path, flags):
    (tmp_path / "tiny").symlink_to(run.folder / "tiny")
    port = free_port()
    command = ["transformers", "serve", "tiny", "--device", "cpu", "--host", "127.0.0.1", "--port", port, *flags]
    with Launch(tmp_path, command, environment, OFFLINE) as server:
        server.wait_for(lambda: is_up(port), "the server")
        usage = json.loads(ask(port, "whole"))["usage"]
        ask(port, "streamed", stream=True)
        waited = ask_slowly(port, "completed")
        ask(port, "refused", status=422, no_such_field=1)
        server.wait_for(lambda: len(server.telemetry.spans("request")) == 4, "the requests' spans")
        server.process.send_signal(signal.SIGTERM)
        server.finish(server.process.wait(60))
    seen = server.telemetry
    for id in "whole", "streamed":
        request = seen.span("request", {"gen_ai.response.id": id})
        assert (request.trace_id, request.error) == (TRACE, None)
        assert request["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
        assert request["gen_ai.usage.output_tokens"] == usage["completion_tokens"]
        assert [len(seen.children(request, f"request.{part}")) for part in ("queue", "prefill", "decode")] == [1, 1, 1]
        assert request.get("request.device_blocks.peak") == (1 if flags else None)
    slow = seen.span("request", {"gen_ai.response.id": "completed"})
    assert BODY_SECONDS <= slow["request.http_seconds"] < slow["request.time_to_first_token"] <= waited
    assert slow["request.time.server"] >= BODY_SECONDS
    refused = seen.span("request", {"error.type": "422"})
    assert (refused["request.id"], refused.trace_id) == ("refused", TRACE)
    answered = [each for each in seen.spans("request") if each is not refused]
    operations = {each["gen_ai.response.id"]: each["gen_ai.operation.name"] for each in answered}
    assert operations == {"whole": "chat", "streamed": "chat", "completed": "text_completion"}
    assert seen.samples("gen_ai.server.time_to_first_token", {"gen_ai.operation.name": "chat"}) == 2
    assert seen.samples("inter_token_latency") == 3 * (usage["completion_tokens"] - 1)
    assert seen.span("startup").error is None
    assert seen.span("model.load").parent_id == seen.span("startup").id
    assert {point.get("engine.index", 0) for point in seen.exports[-1]} == {0}


@pytest.mark.parametrize("flags", [BATCHING, []], ids=["continuous batching", "generate"])
def test_with_a_paused_server_the_times_are_the_clients(run, environment, tmp_path, flags):
    (tmp_path / "tiny").symlink_to(run.folder / "tiny")
    port = free_port()
    command = ["transformers", "serve", "tiny", "--device", "cpu", "--host", "127.0.0.1", "--port", port, *flags]
    with Launch(tmp_path, command, environment, OFFLINE) as server:
        server.wait_for(lambda: is_up(port), "the server")
        ask(port, "first", stream=True)
        began = time.monotonic()
        response = send(port, "paused", stream=True, max_tokens=400)
        [response.readline() for _ in range(6)]
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(5)
        server.process.send_signal(signal.SIGCONT)
        response.read()
        waited = time.monotonic() - began
        server.wait_for(lambda: len(server.telemetry.spans("request")) == 2, "the requests' spans")
        server.process.send_signal(signal.SIGTERM)
        server.finish(server.process.wait(60))
    seen = server.telemetry
    request = seen.span("request", {"gen_ai.response.id": "paused"})
    assert request.seconds == pytest.approx(waited, rel=0.1)
    assert min(seen.total("inter_token_latency"), seen.total("server.event_loop.lag")) > 4.7
    if environment == "transformers":  # its engine is another process, and went on
        assert request["request.engine.duration"] < request.seconds - 1
        assert 0 < request["request.tokenize_seconds"] < seen.total("server.time")
    spent = {point["engine.activity"]: point.value for point in seen.points("engine.time")}
    assert min(spent[activity] for activity in ("scheduling", "launching", "device_wait", "outputs", "idle")) > 0
    assert seen.total("step.duration") == pytest.approx(spent["launching"] + spent["device_wait"], rel=0.05)


def test_a_rejection_counts_under_the_model_that_it_names(run, environment, tmp_path):
    models, port = ("tiny", "newer"), free_port()
    command = ["transformers", "serve", "--device", "cpu", "--host", "127.0.0.1", "--port", port]
    for model in models:
        (tmp_path / model).symlink_to(run.folder / "tiny")
    with Launch(tmp_path, command, environment, OFFLINE) as server:
        server.wait_for(lambda: is_up(port), "the server")
        for model in models:
            ask(port, f"answered-{model}", model=model)
        for model in models:
            ask(port, f"refused-{model}", status=422, model=model, no_such_field=1)
        ask(port, "refused-absent", status=422, model="absent", no_such_field=1)
        server.wait_for(lambda: len(server.telemetry.spans("request")) == 5, "the requests' spans")
        server.process.send_signal(signal.SIGTERM)
        server.finish(server.process.wait(60))
    refused = server.telemetry.spans("request", {"error.type": "422"})
    assert tuple(each.get("gen_ai.request.model") for each in refused) == (*models, None)
