"""Our times against vLLM's histograms, the client and the stand-in device, and what the API server pays for them."""

import json
import tempfile
import threading
import time
from pathlib import Path

import gil

from support.launching import PROGRAMS, Launch
from support.vllm_server import Server

LOADS = {
    "10 a second": (200, 10),
    "32 at a time": (400, "inf", "--max-concurrency", 32),
    "200 at once": (200, "inf"),
    "1,000 at once": (1000, "inf", "--random-output-len", 128),
}
TPOT = "gen_ai.server.time_per_output_token"


def step_time():
    for is_async in True, False:
        for scheduling in True, False:
            with tempfile.TemporaryDirectory() as folder:
                options = {"step_ms": 10, "token_us": 20, "is_async": is_async, "truth": folder}
                arguments = json.dumps({"async_scheduling": scheduling, "additional_config": options})
                run = Launch(Path(folder), ["python", PROGRAMS / "vllm_paced.py", arguments], "vllm").finish()
                error = run.telemetry.total("step.duration") / sum(run.truth()["device_seconds"]) - 1
            yield (
                f"step.duration over device time: asynchronous device {is_async}, scheduling {scheduling}",
                f"{error:+.1%}",
            )


def client_time():
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), {"step_ms": 20, "is_async": True}) as server:
        before = None
        for label, load in LOADS.items():
            clients_ms = server.bench(*load)["mean_tpot_ms"]
            now = server.both_histograms()
            for name, (ours, theirs) in now.items():
                earlier = before[name] if before else ((0, 0), (0, 0))
                ours, theirs = (
                    [a - b for a, b in zip(*pair, strict=True)] for pair in zip((ours, theirs), earlier, strict=True)
                )
                figure = f"{ours[1] / theirs[1] - 1:+.1%} of {theirs[1] / theirs[0] * 1000:.0f} ms"
                yield f"{name} over vLLM's, {label}", f"{figure}; {ours[0] - theirs[0]:+.0f} samples"
                if name == TPOT:
                    errors = (f"{total / count * 1000 / clients_ms - 1:+.1%}" for count, total in (ours, theirs))
                    yield f"Our TPOT, and vLLM's, over the client's, {label}", " and ".join(errors)
            before = now


def _profile_server(is_instrumented):
    options = {"variables": {"OTEL_METRIC_EXPORT_INTERVAL": None}, "launcher": is_instrumented}
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), {"step_ms": 10}, **options) as server:
        flags = "--max-concurrency", 64, "--random-output-len", 128
        (load := threading.Thread(target=server.bench, args=(2000, "inf", *flags))).start()
        server.wait_for(lambda: server.output.count("POST /v1/completions") > 100, "the load")
        time.sleep(1)
        found = gil.sample(Path(folder), server.process.pid, 40)
        load.join()
    return found


def server_share():
    yield gil.in_words("vLLM API server, 64 streams", *_profile_server(True), plain=_profile_server(False))
