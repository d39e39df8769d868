"""`vllm serve` whose threads are taken, and which then freezes on a full log pipe, for a while and for good."""

import base64
import json
import os
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.analysis.findings import detect
from otel_llm_inference.reporter.probes.stacks import is_stopped
from support.launching import FORKED, wait_until
from support.recordings import recorded_by
from support.rig.rig_engine import IMAGE_TOKEN, vision_model
from support.vllm_server import Server

pytestmark = pytest.mark.engine
# The server's output goes through `cat`, which a test can stop.
THROUGH_A_PIPE = "bash", "-c", 'exec "$@" > >(echo $BASHPID > reader.pid; exec cat) 2>&1', "bash"
TEMPLATE = f"{{% for it in messages %}}{{{{ it['content'] | replace('<image>', ' w{IMAGE_TOKEN} ') }}}}{{% endfor %}}"
STALL_SECONDS, DOCUMENT_SECONDS, HOST_SECONDS = 4, 4, 3
BODY = {"prompt": "w7", "max_tokens": 2}


def command(*arguments, **variables):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False, env=variables)
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


def image(shade):
    """A PPM file."""
    return b"P6 8 8 255 " + bytes([shade]) * 192


class SlowHost(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(HOST_SECONDS)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(image(0))

    def log_message(self, *_):
        pass


def ask(run, name, body=BODY, path="completions"):
    """The client's seconds."""
    began = time.monotonic()
    with run.post(name, body, path) as reply:
        assert reply.status == 200, reply.read()
        reply.read()
    return time.monotonic() - began


def show(run, name, url):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return ask(run, name, {"messages": [{"role": "user", "content": content}], "max_tokens": 2}, "chat/completions")


def post_and_wait(run, path, body, seconds, **headers):
    headers |= {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(run.url + path, json.dumps(body).encode(), headers), timeout=seconds)


def take_threads(run, pool):
    document = {"prompt": "w998 " * DOCUMENT_SECONDS}
    holders = [
        pool.submit(ask, run, "document", BODY | document),
        pool.submit(post_and_wait, run, "/tokenize", document, 600),
    ]
    time.sleep(0.5)
    short = pool.submit(ask, run, "short")
    with pytest.raises(TimeoutError):
        post_and_wait(run, "/v1/completions", BODY, 2, **{"X-Request-Id": "impatient"})
    run.took["short"], *_ = (each.result() for each in (short, *holders))
    urls = {f"album-{at}": f"data:image/ppm;base64,{base64.b64encode(image(at)).decode()}" for at in (1, 2, 3)}
    list(pool.map(show, [run] * 3, urls, urls.values()))
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHost) as host:
        threading.Thread(target=host.handle_request).start()
        run.took["linked"] = show(run, "linked", f"http://127.0.0.1:{host.server_port}/image")


@contextmanager
def full_log(run):
    reader = int((run.folder / "reader.pid").read_text())
    os.kill(reader, signal.SIGSTOP)
    run.wait_for(lambda: is_stopped(reader), "the log's reader to stop")
    with open(os.open(f"/proc/{reader}/fd/0", os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as pipe:
        while pipe.write(b"\n"):
            pass
    yield
    os.kill(reader, signal.SIGCONT)


def stalls(run, has_recovered):
    return run.telemetry.spans("stall", {"stall.recovered": has_recovered})


def freeze_for_a_while(run, pool):
    with full_log(run):
        victims = [pool.submit(ask, run, "victim")]
        run.wait_for(lambda: stalls(run, False), "the stall")
        victims.append(pool.submit(ask, run, "unread"))
        run.wait_for(lambda: run.telemetry.total("stall.age") > STALL_SECONDS + 2, "the stall to grow")
        run.wait_for(lambda: "FROZEN for at least" in command("blackbox", run.journals), "the journals to show it")
        run.top, run.log_while_frozen = command("top", "--once", run.journals), run.output
    run.took["victim"], run.took["unread"] = (each.result() for each in victims)
    for at in range(5):
        ask(run, f"afterwards-{at}")
    run.wait_for(lambda: stalls(run, True) and not run.telemetry.total("stall.age"), "the recovery")


def freeze_for_good(run, pool):
    with full_log(run):
        pool.submit(ask, run, "last")
        run.wait_for(lambda: len(stalls(run, False)) == 2, "the second stall")
        run.process.kill()
        wait_until(lambda: run.telemetry.spans("request", {"gen_ai.response.id": "cmpl-last"}), "its request")
    with suppress(ProcessLookupError):
        os.kill(run.core, signal.SIGTERM)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("busy")
    flags = "--renderer-num-workers", 2, "--middleware", "rig_middleware.SlowPreparation", "--chat-template", TEMPLATE
    flags += "--worker-cls", "rig_neighbours.NeighboursWorker"
    pace = {"step_ms": 5, "token_us": 0, "image_ms": 0, "logprobs_ms": 0}
    variables = FORKED | {"OTEL_LLM_INFERENCE_STALL_SECONDS": STALL_SECONDS}
    model = vision_model(folder)["model"]
    with (
        ThreadPoolExecutor(3) as pool,
        Server(folder, pace, *flags, model=model, inside=THROUGH_A_PIPE, variables=variables) as run,
    ):
        run.took = {}
        ask(run, "alone")
        time.sleep(STALL_SECONDS + 3)  # an idle server is not a frozen one
        run.when_healthy = {each.name for each in detect(recorded_by(run))}
        take_threads(run, pool)
        freeze_for_a_while(run, pool)
        freeze_for_good(run, pool)
        run.finish(-signal.SIGKILL)
    run.findings = {each.name: each for each in detect(recorded_by(run))}
    return run


def explain(run, name):
    return command("explain", name, run.folder / "collected.jsonl")


def chat(run, name):
    return run.telemetry.span("request", {"gen_ai.response.id": f"chatcmpl-{name}"})


def test_a_healthy_server_raises_neither_finding(run):
    assert not run.when_healthy & {"stall", "preprocessing"}
    assert run.request("alone").get("request.time.tokenizer_wait") is None


def test_a_wait_for_a_tokenizer_thread_is_a_part_with_its_culprits(run):
    span = run.request("short")
    waited = span["request.time.tokenizer_wait"]
    assert run.took["short"] / 2 < waited < run.took["short"]
    assert span["request.tokenize_seconds"] < waited / 2
    assert sum(value for key, value in span.attributes.items() if ".request.time." in key) == pytest.approx(
        span.seconds, abs=0.001
    )
    culprits = dict(zip(span["request.delayed_by.ids"], span["request.delayed_by.seconds"], strict=True))
    assert [culprits["cmpl-document"], culprits["POST /tokenize"]] == pytest.approx([waited / 2] * 2, rel=0.1)
    assert "cmpl-document held a tokenizer thread" in span["request.explanation"]
    assert "cmpl-document held a tokenizer thread" in explain(run, "short")
    assert run.telemetry.total("request.time", {"request.part": "tokenizer_wait"}) >= waited


def test_the_culprit_did_not_wait(run):
    span = run.request("document")
    assert span.get("request.time.tokenizer_wait") is None
    assert span["request.tokenize_seconds"] >= DOCUMENT_SECONDS
    assert "went to tokenizing its prompt" in span["request.explanation"]


def test_a_client_that_left_while_it_waited_for_a_thread_has_its_culprits(run):
    span = run.telemetry.span("request", {"request.id": "impatient"})
    assert span["request.time.tokenizer_wait"] > span.seconds / 2
    assert "cmpl-document" in span["request.delayed_by.ids"]


def test_the_report_names_those_that_held_the_threads(run):
    found = run.findings["preprocessing"]
    assert "waiting for a tokenizer thread" in found.summary
    assert f"cmpl-document, with a prompt of {DOCUMENT_SECONDS} tokens, held a tokenizer thread" in " ".join(
        found.evidence
    )
    assert "--renderer-num-workers" in found.advice


def test_images_wait_for_the_one_thread_that_preprocesses_them(run):
    *others, last = sorted(
        (chat(run, f"album-{at}") for at in (1, 2, 3)), key=lambda each: each.get("request.time.media_wait") or 0
    )
    assert last["request.time.media_wait"] > 1
    assert {each["gen_ai.response.id"] for each in others} <= {*last["request.delayed_by.ids"]}
    assert 1 <= last["request.media_preprocess_seconds"] < last.seconds - last["request.time.media_wait"]
    assert "--api-server-count" in explain(run, last["request.id"])


def test_a_slow_media_host_is_not_the_chat_template(run):
    span = chat(run, "linked")
    assert (
        span["request.chat_template_seconds"] < HOST_SECONDS <= span["request.media_load_seconds"] < run.took["linked"]
    )
    assert run.telemetry.total("server.time", {"server.activity": "media_load"}) >= HOST_SECONDS
    assert "went to fetching and decoding its media" in explain(run, "linked")


def test_a_frozen_server_is_a_stall_with_its_stack_while_our_own_warning_waits(run):
    stall = stalls(run, False)[0]
    assert (stall["stall.kind"], stall["stall.waiting_for"], stall["process.pid"]) == ("server", "log", run.process.pid)
    assert "logging/__init__.py" in stall["code.stacktrace"]
    assert stall["request.ids"] == [run.request("victim")["request.id"]]
    assert f"process {run.process.pid} frozen for" in run.top
    assert "on a full stdout or stderr" in run.top
    assert "stall: the event loop of the API server" not in run.log_while_frozen
    assert "stall: the event loop of the API server" in run.output


def test_its_victims_are_those_that_it_held_or_had_not_read(run):
    [stall] = stalls(run, True)
    slowdown = max(run.telemetry.spans("slowdown"), key=lambda each: each.seconds)
    assert stall["request.ids"] == [run.request(name)["request.id"] for name in ("victim", "unread")]
    assert slowdown["request.ids"] == stall["request.ids"]
    assert stall.seconds == pytest.approx(run.took["victim"], rel=0.2)
    assert run.request("unread")["request.event_loop_lag_seconds"] == pytest.approx(run.took["unread"], rel=0.3)
    assert "must keep reading its stdout and stderr" in explain(run, "victim")


def test_a_server_that_is_killed_while_frozen_did_not_recover_or_answer(run):
    found = run.findings["stall"]
    assert found.summary.startswith("The API server was frozen for at least")
    assert (found.count, found.summary.endswith("holding up 1 request, and did not recover.")) == (2, True)
    assert run.request("last")["error.type"] == "unfinished"
    assert run.telemetry.total("stalls", {"stall.kind": "server"}) == 2
    assert "logging/__init__.py" in command("blackbox", stalls(run, False)[1]["blackbox.path"])


def test_the_history_has_both_findings(run):
    report = command("report", "--last", "1h", OTEL_LLM_INFERENCE_BLACKBOX_DIR=str(run.blackbox))
    assert "The API server was frozen" in report
    assert "cmpl-document, with a prompt" in report
