"""The real SGLang's server, in its overlapped loop and with its own tracing, until a leak kills it.

`sgl_kernel` is a stub. The device's pace, CUDA graphs and HiCache's copies are the rig's stand-ins.
"""

import json
import random
import re
import signal
import statistics
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import IncompleteRead

import pytest
from click.testing import CliRunner

from otel_llm_inference.blackbox import record
from otel_llm_inference.cli import main
from otel_llm_inference.journal import events
from otel_llm_inference.report.model import scheduler_limits
from support import sglang_runs
from support.collector import Collector
from support.launching import Launch, free_port, wait_until
from support.recordings import recorded_by
from support.rig.rig_engine import model_with_tokenizer
from support.rig.sgl.rig_sglang_device import STEP_SECONDS

pytestmark = pytest.mark.engine
PAGE, POOL, SLOTS = 16, 1024, 6
PAUSE_SECONDS, ADMIN = 1, {"Authorization": "Bearer test"}
BODY_SECONDS = 0.23
TRACE, CALLER = "ab" * 16, "cd" * 8


class Server(Launch):
    def __init__(self, folder, *more):
        port, self.own_collector, self.told = free_port(), Collector("grpc"), {}
        self.url = f"http://127.0.0.1:{port}"
        flags = f"""--model-path {model_with_tokenizer(folder)["model"]} --load-format dummy --device cpu
            --host 127.0.0.1 --port {port} --attention-backend torch_native --sampling-backend pytorch
            --page-size {PAGE} --max-total-tokens {POOL} --max-running-requests {SLOTS} --chunked-prefill-size 256
            --schedule-conservativeness 0.1 --enable-hierarchical-cache --hicache-ratio 4 --enable-metrics
            --admin-api-key test --enable-trace --otlp-traces-endpoint {self.own_collector.endpoint.removeprefix("http://")}"""
        variables = sglang_runs.variables("truth", "paced", "host", "graphs", "faults")
        variables["OTEL_LLM_INFERENCE_TENANT"] = "user"
        super().__init__(folder, ["python", "-m", "sglang.launch_server", *flags.split(), *more], "sglang", variables)

    def post(self, path, body, **headers):
        headers["Content-Type"] = "application/json"
        try:
            return urllib.request.urlopen(urllib.request.Request(self.url + path, json.dumps(body).encode(), headers))
        except urllib.error.HTTPError as error:
            return error

    def generate(self, name, prompt=8, tokens=4, seed=None, **sampling):
        body = {"input_ids": random.Random(seed or name).choices(range(3, 900), k=prompt), "rid": name}
        answer = self.post("/generate", body | {"sampling_params": {"max_new_tokens": tokens, **sampling}})
        self.told[name] = json.load(answer)["meta_info"]

    def start(self, name, prompt, tokens, **options):
        """Return once it has a token, with a function that reads the rest."""
        body = {"input_ids": random.Random(name).choices(range(3, 900), k=prompt), "rid": name, "stream": True}
        stream = self.post(
            "/generate", body | options | {"sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}
        )
        first = stream.readline()

        def finish():
            chunks = [line for line in (first, *stream) if line.startswith(b"data: {")]
            self.told[name] = json.loads(chunks[-1].removeprefix(b"data: "))["meta_info"]

        return finish

    def request(self, name):
        return self.telemetry.span("request", {"request.id": name})


def park_a_prefill(server, pool):
    """The long one is let in while the pool is empty, and its last chunks would take the room promised to the hog."""
    finish = server.start("hog", 20, 500)
    long = pool.submit(server.generate, "long", 820, 1, ignore_eos=True)
    steps = (server.folder / "truth.jsonl").read_text
    wait_until(lambda: '"long"' in steps(), "its first chunk")
    behind = pool.submit(server.generate, "behind")
    wait_until(lambda: steps().count('"long"') > 150, "the hog to run on")
    server.post("/abort_request", {"rid": "hog"}, **ADMIN).read()
    finish(), long.result(), behind.result()


def outrank(server):
    lows = [server.start(f"low-{at}", 8, 100, priority=0) for at in range(SLOTS)]
    for finish in server.start("high", 8, 40, priority=100), *lows:
        finish()


def pause(server, pool, mode):
    finish = server.start(mode, 8, 60)
    assert server.post("/pause_generation", {"mode": mode}, **ADMIN).status == 200
    during = pool.submit(server.generate, f"during-{mode}")
    time.sleep(PAUSE_SECONDS)
    server.post("/continue_generation", {}, **ADMIN).read()
    finish(), during.result()


def fail_streams(server):
    body = {"model": "any", "prompt": "w5 w6", "max_tokens": 40, "ignore_eos": True, "stream": True}
    chunks = server.post("/v1/completions", body | {"rid": "error-chunk"}).read().decode()
    server.code_in_stream = re.search(r'"code": ?(\d+)', chunks)[1]
    with pytest.raises(IncompleteRead):
        server.post("/v1/completions", body | {"rid": "broken"}).read()
    server.wait_for(lambda: server.telemetry.spans("request", {"request.id": "error-chunk"}), "its end")


def ask_slowly(server):
    """The server has the request's head for a while before its body."""

    def body():
        yield b"{"
        urllib.request.urlopen(f"{server.url}/model_info").read()  # The server has read what came before this.
        time.sleep(BODY_SECONDS)
        yield json.dumps({"input_ids": [5] * 8, "rid": "slow", "sampling_params": {"max_new_tokens": 4}})[1:].encode()

    began, headers = time.monotonic(), {"Content-Type": "application/json"}
    answer = urllib.request.urlopen(urllib.request.Request(f"{server.url}/generate", body(), headers))
    server.told["slow"], server.waited = json.load(answer)["meta_info"], time.monotonic() - began


def play(server):
    server.warm_metrics = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    with ThreadPoolExecutor(12) as pool:
        server.generate("first", 200)
        list(pool.map(lambda at: server.generate(f"crowd-{at}", 100, 120, temperature=0), range(7)))
        list(pool.map(lambda at: server.generate(f"slots-{at}", 8, 30, ignore_eos=True), range(12)))
        server.generate("from-host", 200, seed="first")
        park_a_prefill(server, pool)
        outrank(server)
        pause(server, pool, "in_place")
        pause(server, pool, "retract")
    server.refusal = server.post("/generate", {"input_ids": [5] * 5000, "rid": "too-long"}).status
    fail_streams(server)
    ask_slowly(server)
    greedy = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    twin = {"text": "The capital city of France is", "rid": "like-its-warm-up", "sampling_params": greedy}
    server.post("/generate", twin).read()
    server.generate("late-compile", 29)
    server.generate("grammar", regex="w[0-9]+")
    chat = {"model": "any", "messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 9, "ignore_eos": True}
    body = chat | {"rid": "chat", "stream": True, "user": "alice"}
    server.post("/v1/chat/completions", body, traceparent=f"00-{TRACE}-{CALLER}-01").read()
    assert len(json.load(server.post("/v1/chat/completions", chat | {"n": 2}))["choices"]) == 2
    assert server.post("/v1/chat/completions", {}).status == 400
    urllib.request.urlopen(f"{server.url}/health_generate").read()
    with server.post("/v1/chat/completions", body | {"rid": "gone", "max_tokens": 900}) as stream:
        stream.readline()
    server.wait_for(lambda: server.telemetry.spans("request", {"request.id": "gone"}), "the abort")
    wait_until(lambda: any(each.trace_id == TRACE for each in server.own_collector.telemetry.all_spans), "its spans")
    server.metrics = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    with suppress(OSError, ValueError):
        finish = server.start("leaky", 8, 60)
        server.process.terminate()  # it drains, so the leak comes after the signal
        finish()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("sglang"), "--enable-priority-scheduling") as server:
        try:
            server.wait_for(lambda: "ready to roll" in server.output, "the server")
            play(server)
            return server.finish(-signal.SIGKILL)
        finally:
            server.own_collector.stop()


def theirs(server, name, label=""):
    """By how much its counter has grown since its own warm-up request."""
    pattern = re.compile(rf"^sglang:{name}{{.*{label}.*}} (\S+)$", re.MULTILINE)
    return sum(map(float, pattern.findall(server.metrics))) - sum(map(float, pattern.findall(server.warm_metrics)))


def test_every_step_is_as_the_scheduler_has_it(server):
    [crash] = server.blackbox.glob("crash-*")
    steps = [each for each in sglang_runs.truth(server.folder) if "step" in each]
    assert sglang_runs.steps_in(record.load(crash).journals) == steps


def test_every_request_is_as_its_client_was_told(server):
    for name in server.told.keys() - {"leaky"}:
        ours, told = server.request(name), server.told[name]
        assert ours["gen_ai.response.finish_reasons"] == [told["finish_reason"]["type"]]
        assert ours["gen_ai.usage.output_tokens"] == told["completion_tokens"]
        assert ours["gen_ai.usage.cache_read.input_tokens"] == told["cached_tokens"]
        assert ours["request.preemptions"] == told["num_retractions"]
    assert server.request("gone")["gen_ai.response.finish_reasons"] == ["abort"]
    assert server.request("gone").error is None
    assert server.request("error-chunk")["error.type"] == server.code_in_stream
    assert server.request("broken")["error.type"] == "500"
    assert server.request("too-long")["error.type"] == str(server.refusal)
    assert len(server.telemetry.spans("request", {"error.type": "400"})) == 3
    assert not any("HEALTH" in each.get("request.id", "") for each in server.telemetry.spans("request"))


def test_a_request_is_timed_from_its_receipt(server):
    slow = server.request("slow")
    assert BODY_SECONDS <= slow["request.http_seconds"] < slow["request.time_to_first_token"] <= server.waited
    assert slow["request.time.server"] >= BODY_SECONDS


def test_totals_are_those_of_its_own_metrics(server):
    total = server.telemetry.total
    assert total("preemptions") == sum(each["num_retractions"] for each in server.told.values())
    for_memory = server.telemetry.spans("preemption", {"preemption.cause": "memory"})
    assert len(for_memory) == theirs(server, "num_retracted_requests_total") > 0
    assert total("tokens", {"token.type": "input"}) == theirs(server, "prompt_tokens_total") + 8  # the last came later
    for source in "device", "host":
        ours = total("kv_cache.hits", {"hit.source": source})
        assert ours == theirs(server, "cached_tokens_total", f'cache_source="{source}"')


def test_its_warm_up_request_is_no_clients(server):
    [warm_up] = next(each["batch"] for each in sglang_runs.truth(server.folder) if "step" in each)
    requests = server.telemetry.spans("request")
    assert warm_up not in {each["request.id"] for each in requests}
    assert min(requests, key=lambda each: each.start)["request.id"] == "first"
    assert server.request("like-its-warm-up")["gen_ai.usage.output_tokens"] == 8
    outputs = [each.get("gen_ai.usage.output_tokens", 0) for each in requests]
    assert server.telemetry.total("tokens", {"token.type": "output"}) == sum(outputs)


def test_its_garbage_collection_at_start_up_is_no_lag(server):
    [crash] = server.blackbox.glob("crash-*")
    records = [each for journal in record.load(crash).journals for each in journal.records]
    recorded = [(each.time, event) for each in records for event in each.events]
    first = min(it.arrival for _, it in recorded if isinstance(it, events.RequestReceived) and it.request == "first")
    assert min(at - sum(it.lags) for at, it in recorded if isinstance(it, events.LoopLagged)) >= first


def test_hicache_is_the_host_tier(server):
    loaded = server.told["from-host"]["cached_tokens_details"]["host"]
    assert server.request("from-host")["request.host_blocks.peak"] == loaded // PAGE > 0
    assert server.telemetry.span("scheduler.init")["kv_cache.host_tier"] == "HiCache"
    for direction in "to_host", "to_device":
        copied = sum(each.get(direction, 0) for each in sglang_runs.truth(server.folder))
        assert server.telemetry.total("kv_cache.io", {"direction": direction}) == copied > 0


def test_a_step_lasts_until_the_device_has_done(server):
    assert statistics.median(each.seconds for each in server.telemetry.spans("step")) > 0.9 * STEP_SECONDS


def test_reasons_for_waiting(server):
    assert server.request("grammar")["request.time.queue.grammar"] > 0.4
    assert any(server.request(f"slots-{at}").get("request.time.queue.batch_slots") for at in range(12))


def largest_part(request):
    parts = {key.partition(".time.")[2]: value for key, value in request.attributes.items() if ".time." in key}
    parts.pop("slowdown", None)  # which any other program on the host can cause
    return max(parts, key=parts.get)


@pytest.mark.parametrize("name", ["long", "behind"])
def test_a_parked_prefill_and_those_behind_it_wait_for_blocks(server, name):
    request = server.request(name)
    assert server.request("long")["request.first_step"] < server.request("hog")["request.last_step"] - 100
    assert largest_part(request) == request["request.delayed_by.parts"][0] == "queue.kv_blocks"
    assert request["request.delayed_by.ids"][0] == "hog"
    assert request["request.delayed_by.seconds"][0] == pytest.approx(request["request.time.queue.kv_blocks"], rel=0.1)


def test_a_retraction_has_its_cause(server):
    [low] = [name for name, told in server.told.items() if name.startswith("low") and told["num_retractions"]]
    for name, cause in (low, "priority"), ("retract", "pause"):
        assert server.telemetry.span("preemption", {"preemption.cause": cause})["request.id"] == name
    assert server.request(low)["request.delayed_by.parts"][0] == "queue.batch_slots"


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_is_a_wait_and_not_work(server, mode):
    assert server.request(mode)["request.time.queue.other"] > 0.9 * PAUSE_SECONDS
    during = server.request(f"during-{mode}")
    assert during["request.time.queue.other"] > 0.5 * PAUSE_SECONDS
    assert during["request.tokenize_seconds"] <= during["request.time.server"] < during["request.time.queue.other"]


def test_its_own_tracing_goes_on_beside_ours(server):
    chat = server.request("chat")
    assert (chat.trace_id, chat.parent_id, chat["gen_ai.operation.name"]) == (TRACE, CALLER, "chat")
    assert chat["tenant"] == "alice"
    own = [each for each in server.own_collector.telemetry.all_spans if each.trace_id == TRACE]
    assert {each.resource["service.name"] for each in own} == {"sglang"}


def test_a_replay_would_have_its_limits_and_its_priorities(server):
    recorded = recorded_by(server)
    ((key, engine),) = recorded.engines.items()
    limits = scheduler_limits.of(recorded, key)
    assert (limits.slots, limits.budget, limits.blocks, limits.block_size) == (SLOTS, 256, POOL // PAGE, PAGE)
    assert (limits.has_priorities, limits.is_async, limits.conservativeness) == (True, True, 0.1)
    assert (limits.graphs, limits.prefill_graphs) == ([1, 4], [32])
    ranked = [recorded.requests_by_id[name] for name in ("high", "low-0", "first")]
    assert [each.priority for each in ranked] == [100, 0, None]
    high, low, without = scheduler_limits.priorities(engine, ranked)
    assert high < low < without
    assert "KV offloading" in scheduler_limits.unmodelled(recorded, key)


def test_graphs_are_buckets(server):
    captures = server.telemetry.spans("compile", {"compile.kind": "cuda_graph", "stage": "warmup"})
    assert [each["compile.inputs"] for each in captures] == [["batch=1"], ["batch=4"], ["tokens=32"]]
    assert f"batch={SLOTS}" in server.telemetry.span("warmup")["warmup.gaps"][0]
    steps = [each for each in sglang_runs.truth(server.folder) if "step" in each]
    unfit = sum(each["tokens"] > (4 if each["tokens"] == len(each["batch"]) else 32) for each in steps)
    assert server.telemetry.total("step.without_graph") == unfit > 0


def test_only_a_compile_after_its_own_first_request_is_late(server):
    compiles = [each for each in server.telemetry.spans("compile") if each["compile.kind"] != "cuda_graph"]
    assert [each["stage"] for each in compiles] == ["warmup", "serving"]


def test_the_black_box_shows_the_leak_and_who_ended_last(server):
    assert server.telemetry.span("crash")["error.type"] == "StateCheckError"
    text = CliRunner().invoke(main, ["blackbox", str(server.blackbox)]).output
    assert f"Leak      the full pool is off by -32 of {POOL:,} slots" in text
    assert re.search(r"reason  request\n.* leaky\n.* abort +gone\n", text)
