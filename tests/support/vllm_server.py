"""`vllm serve` in front of the rig's worker, and its clients."""

import json
import os
import re
import subprocess
import time
import urllib.error
import urllib.request

from support.launching import FORKED, PATIENCE_SECONDS, QUICK_START, QUIET, RIG, Launch, free_port, programs_of
from support.rig.rig_engine import model_with_tokenizer

THEIRS = {
    "gen_ai.server.time_to_first_token": "time_to_first_token_seconds",
    "gen_ai.server.request.duration": "e2e_request_latency_seconds",
    "gen_ai.server.time_per_output_token": "request_time_per_output_token_seconds",
    "inter_token_latency": "inter_token_latency_seconds",
}
FROM_RECEIPT = "gen_ai.server.time_to_first_token", "gen_ai.server.request.duration"


class Server(Launch):
    def __init__(self, folder, options, *flags, model=None, environment="vllm", is_recorded=False, inside=(), **more):
        self.model, self.port = model or model_with_tokenizer(folder)["model"], free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # The CPU build's `vllm` command cannot find its own version.
        command = (
            ["vllm", "serve"]
            if environment == "vllm"
            else ["python", "-m", "vllm.entrypoints.openai.api_server", "--model"]
        )
        command += [self.model, "--host", "127.0.0.1", "--port", self.port, "--dtype", "float32"]
        command += ["--enforce-eager", "--max-model-len", 4096, "--additional-config", json.dumps(options)]
        if FORKED.items() <= more.get("variables", {}).items():
            # A forked core has the server's socket. If vLLM kills it and does not wait, it can trip over the zombie.
            command += ["--shutdown-timeout", 20]
        self.recording = folder / "recording"
        before = ["otel-llm-inference", "run", "--out", self.recording, "--"] if is_recorded else inside
        super().__init__(folder, [*before, *command, *flags], environment, **{"launcher": not is_recorded} | more)

    def __enter__(self):
        try:
            self.wait_for_server(self.port)
        except BaseException:
            self.kill()
            raise
        core = re.search(r"EngineCore\S* pid=(\d+)", self.output)  # V0 has none.
        self.core = core and int(core[1])
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)

    def bench(self, prompts, rate, *flags):
        """Returns what the client measured."""
        command = [programs_of("vllm") / "vllm", "bench", "serve", "--base-url", self.url, "--model", self.model]
        command += ["--random-input-len", 200, "--random-output-len", 40, "--ignore-eos", "--num-prompts", prompts]
        command += ["--save-result", "--result-dir", self.folder, "--result-filename", "bench.json"]
        variables = QUIET | {"PYTHONPATH": RIG, "HF_HUB_OFFLINE": "1", QUICK_START: os.environ.get(QUICK_START, "")}
        subprocess.run(
            [*map(str, [*command, "--request-rate", rate, *flags])], env=variables, check=True, capture_output=True
        )
        return json.loads((self.folder / "bench.json").read_text())

    def post(self, name, body, path="completions", **headers):
        headers |= {"Content-Type": "application/json", "X-Request-Id": name}
        request = urllib.request.Request(f"{self.url}/v1/{path}", json.dumps(body).encode(), headers)
        try:
            return urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            return error

    def stream(self, name, words=5, tokens=20, **headers):
        """When each chunk came, from the request's start."""
        began, body = time.monotonic(), {"prompt": "w7 " * words, "max_tokens": tokens, "ignore_eos": True}
        with self.post(name, body | {"stream": True}, **headers) as lines:
            return [time.monotonic() - began for line in lines if line.startswith(b"data: {")]

    def request(self, name):
        return self.telemetry.span("request", {"gen_ai.response.id": f"cmpl-{name}"})

    def both_histograms(self):
        """vLLM's clock starts after the HTTP layer, so that layer's time is taken off our TTFT and duration."""
        text = urllib.request.urlopen(f"{self.url}/metrics").read().decode()

        def theirs(name, part):
            return float(re.search(rf"^vllm:{name}_{part}{{.*}} (\S+)$", text, re.MULTILINE)[1])

        ended = theirs("e2e_request_latency_seconds", "count")
        self.wait_for(lambda: self.telemetry.samples("gen_ai.server.request.duration") == ended, "our metrics")
        self.wait_for(lambda: len(self.telemetry.spans("request")) == ended, "our spans")
        in_http = sum(span["request.http_seconds"] for span in self.telemetry.spans("request"))
        return {
            ours: [
                (self.telemetry.samples(ours), self.telemetry.total(ours) - (in_http if ours in FROM_RECEIPT else 0)),
                (theirs(name, "count"), theirs(name, "sum")),
            ]
            for ours, name in THEIRS.items()
        }
