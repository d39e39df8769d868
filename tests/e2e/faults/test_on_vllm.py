"""One case of each family of faults on real vLLM, in two launches."""

import json
import os
import signal
import urllib.request

import pytest

from e2e.faults.toy import processes_naming, records_in
from support.launching import PROGRAMS, RIG, USUAL_START, Launch, free_port, programs_of, wait_until
from support.rig.rig_engine import model_with_tokenizer

pytestmark = pytest.mark.engine


def rig_tokens(prompt_tokens, count):
    """The rig's worker answers with 3 plus the token's position."""
    return [3 + prompt_tokens + at for at in range(count)]


def is_generating(run):
    running = run.telemetry.exports and run.telemetry.points("request.active", {"request.state": "running"})
    return any(point.value for point in running or ())


def wait_for_every_process(run):
    def group_is_empty():
        try:
            os.killpg(run.process.pid, 0)
        except ProcessLookupError:
            return True
        return False

    assert run.process.wait(120) is not None
    wait_until(lambda: group_is_empty() and not processes_naming(run.folder), "every process to end", 60)


def check_nothing_is_blamed_or_left(run):
    assert not run.telemetry.spans("crash") + run.telemetry.spans("stall")
    assert run.telemetry.total("crashes") == 0
    assert {point["hook.state"] for point in run.telemetry.points("hook.status")} == {"active"}
    assert not [*run.journals.glob("otel-llm-inference-*"), *records_in(run.blackbox)]


class TestServer:
    """Its journal folder is unusable and its collector down. Then its reporter is killed, and its group terminated."""

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        folder, port = tmp_path_factory.mktemp("serve"), free_port()
        (folder / "file").touch()
        (folder / "journals").mkdir()
        [fastapi] = programs_of("fastapi-instrumentation").parent.glob("lib/*/site-packages")
        variables = {
            "OTEL_LLM_INFERENCE_JOURNAL_DIR": folder / "file/journals",
            "TMPDIR": folder / "journals",
            "VLLM_RPC_BASE_PATH": "/tmp",  # a socket's path must be short
            "PYTHONPATH": f"{RIG}{os.pathsep}{fastapi}",
        }
        command = ["vllm", "serve", model_with_tokenizer(folder)["model"], "--host", "127.0.0.1", "--port", port]
        command += ["--dtype", "float32", "--enforce-eager", "--block-size", 32, "--max-model-len", 4096]
        command += ["--num-gpu-blocks-override", 200, "--additional-config", '{"step_ms": 250}']

        def complete(name, **options):
            body = json.dumps({"prompt": "w7 " * 10, "max_tokens": 2, "ignore_eos": True, **options}).encode()
            headers = {"Content-Type": "application/json", "X-Request-Id": name}
            url = f"http://127.0.0.1:{port}/v1/completions"
            return urllib.request.urlopen(urllib.request.Request(url, body, headers))

        def ask(name):
            run.answers[name[:8]] = json.load(complete(name))["choices"][0]["text"].split()

        with Launch(folder, command, "vllm", variables, fault="down") as run:
            run.answers = {}
            run.wait_for_server(port)
            ask("down")
            run.wait_for(lambda: "not getting through" in run.output, "the warning")
            run.collector.recover()
            ask("back")
            run.wait_for(lambda: cls.requests(run, "back") and run.telemetry.exports, "export to resume")
            outputs = {"token.type": "output"}  # the first export may be an old one, with no tokens yet
            run.wait_for(lambda: [each.value for each in run.telemetry.points("tokens", outputs)] == [4], "the counts")
            os.kill(first := run.reporter(), signal.SIGKILL)
            ask("orphaned")
            run.reporter(other_than=first)
            ask("huge" * 10_000)
            run.wait_for(lambda: cls.requests(run, "huge") and not is_generating(run), "the last answer")
            with complete("cut", max_tokens=4000, stream=True) as stream:
                stream.readline()
                run.wait_for(lambda: is_generating(run), "the long request")
                os.killpg(run.process.pid, signal.SIGTERM)
                # vLLM does not always end the stream, and its HTTP server waits for every client to hang up.
                wait_until(lambda: "Shutting down" in run.output, "the HTTP server's shutdown")
            wait_for_every_process(run)
            return run.finish(code=0, healthy=False)

    @staticmethod
    def requests(run, name):
        return [span for span in run.telemetry.spans("request") if name in span.get("gen_ai.response.id", "")]

    def test_the_tokens_are_unchanged(self, run):
        text = [f"w{token}" for token in rig_tokens(10, 2)]
        assert run.answers == dict.fromkeys(["down", "back", "orphaned", "hugehuge"], text)

    def test_each_request_since_the_collector_came_back_is_sent_once(self, run):
        for name in "back", "orphaned", "huge", "cut":
            assert len(self.requests(run, name)) == 1, name
        assert run.telemetry.total("dropped", {"dropped.reason": "reporter_replaced"}) == 1
        assert run.telemetry.total("dropped", {"dropped.reason": "error"}) == 0

    def test_a_request_joins_the_server_span(self, run):
        for name in "orphaned", "huge":
            [request] = self.requests(run, name)
            server = next(run.telemetry.ancestors(request))
            assert (server.scope, server.name) == ("opentelemetry.instrumentation.fastapi", "POST /v1/completions")

    def test_the_log_gets_a_few_lines(self, run):
        warnings = [line for line in run.log if "INFO" not in line]
        for cause in "Journals go to the temporary folder", "The reporter has ended":
            assert sum(cause in line for line in warnings) == 1
        assert len(warnings) <= 10, warnings

    def test_sigterm_in_a_step_is_no_crash(self, run):
        check_nothing_is_blamed_or_left(run)


class TestScript:
    """It creates an engine twice, uses ids that no exporter would take, and gets Ctrl-C as it generates."""

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        command, variables = ["python", PROGRAMS / "vllm_interrupted.py"], {"OTEL_LLM_INFERENCE_LOG_REQUESTS": "true"}
        with Launch(tmp_path_factory.mktemp("script"), command, "vllm", USUAL_START | variables) as run:
            run.wait_for(lambda: len(run.telemetry.spans("request")) == 6, "the first answers")
            run.wait_for(lambda: run.telemetry.total("tokens", {"token.type": "output"}) > 6 * 5, "the long request")
            os.killpg(run.process.pid, signal.SIGINT)
            wait_for_every_process(run)
            return run.finish(code=1)  # as without us: something that runs at exit hides the signal

    def test_the_tokens_are_unchanged(self, run):
        assert run.result == [rig_tokens(10, 5)] * 6

    def test_each_engine_has_its_own_startup_and_counts(self, run):
        roots = run.telemetry.spans("startup")
        assert [root["engine.index"] for root in roots] == [0, 1]
        caches = [run.telemetry.children(root, "kv_cache.init") for root in roots]
        assert [[cache["kv_cache.blocks"] for cache in each] for each in caches] == [[40], [50]]
        assert run.telemetry.total("tokens", {"token.type": "output", "engine.index": 0}) == 5 * 5

    def test_odd_ids_are_sent_bounded_and_logged_as_text(self, run):
        requests = run.telemetry.spans("request", {"engine.index": 0})
        assert len({span["request.id"] for span in requests}) == len(requests) == 5
        assert "lone \\ud800 surrogate" in {span["gen_ai.response.id"] for span in requests}
        assert max(span.size for span in run.telemetry.all_spans) < 16_000
        assert all(line.isprintable() and len(line) < 1000 for line in run.log)

    def test_ctrl_c_in_a_step_is_no_crash(self, run):
        assert len(run.telemetry.spans("request", {"engine.index": 1})) == 2
        check_nothing_is_blamed_or_left(run)
