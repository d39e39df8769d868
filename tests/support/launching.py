"""Runs a program as a user would: `opentelemetry-instrument python program.py`."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

from otel_llm_inference.journal.heartbeat import Heartbeat
from support import soundness
from support.collector import Collector

CHECKOUT = Path(__file__).parents[2]
PROGRAMS = CHECKOUT / "tests/support/programs"
RIG = CHECKOUT / "tests/support/rig"
PATIENCE_SECONDS = int(os.environ.get("PATIENCE_SECONDS", 600))
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# It names a file that an engine's Python runs first. The tests set it to quick_start.py, and the benchmarks do not.
QUICK_START = "TESTS_QUICK_START"
USUAL_START = {QUICK_START: None}
# Unless it is told to fork, `vllm serve` spawns its processes, and each imports vLLM again.
FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
_RUN_FIRST = f"import os; (file := os.environ.get('{QUICK_START}')) and __import__('runpy').run_path(file)\n"


@cache
def programs_of(environment):
    """The `bin` folder of one of the environments in requirements/, built if need be."""
    if environment is None:
        return Path(sys.executable).parent
    script = CHECKOUT / "scripts/environments.py"
    home = Path(subprocess.check_output([sys.executable, script, environment], text=True).strip())
    # A sitecustomize.py would not do, since the launcher puts its own in front.
    [packages] = home.glob("lib/*/site-packages")
    if not (hook := packages / "tests-quick-start.pth").exists():
        hook.write_text(_RUN_FIRST)
    return home / "bin"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


_OUR_LINE = re.compile(r"(?<=\])(DEBUG|INFO|WARNING|ERROR) [\d: -]+ \[otel-llm-inference\].*")


class Launch:
    """A running program. `launcher=False` runs it plain, though still with the collector's address."""

    def __init__(
        self, folder, command, environment=None, variables=None, launcher=True, protocol="http/protobuf", fault=None
    ):
        self.folder = folder
        self.journals = folder / "journals"
        self.blackbox = folder / "blackbox"
        self.collector = Collector(protocol, fault)
        self.telemetry = self.collector.telemetry
        programs = programs_of(environment)
        inherited = {
            key: value for key, value in os.environ.items() if "OTEL_" not in key and "LLM_INFERENCE" not in key
        }
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)
        chosen = {
            **inherited,
            **QUIET,
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(RIG) if environment == "vllm" else "",
            "VLLM_CACHE_ROOT": programs.parent / "vllm-cache",  # versions would overwrite each other's
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.collector.endpoint,
            "OTEL_METRIC_EXPORT_INTERVAL": "250",
            "OTEL_LLM_INFERENCE_BLACKBOX_DIR": str(self.blackbox),
            "OTEL_LLM_INFERENCE_JOURNAL_DIR": str(self.journals),
            **({} if protocol == "http/protobuf" else {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol}),
            **(variables or {}),
        }
        with open(folder / "output.txt", "w") as output:
            self.process = subprocess.Popen(
                [*(["opentelemetry-instrument"] if launcher else []), *map(str, command)],
                env={key: str(value) for key, value in chosen.items() if value is not None},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self.folder / "output.txt").read_text(errors="replace")

    @property
    def log(self):
        # The reporter can write while one of the engine's progress bars has not ended its line.
        lines = (line for line in self.output.splitlines() if "[otel-llm-inference]" in line)
        return [found[0] if (found := _OUR_LINE.search(line)) else line for line in lines]

    @property
    def warnings(self):
        return [line for line in self.log if not line.startswith("INFO")]

    @property
    def result(self):
        """What the program printed as JSON after the word RESULT."""
        return json.loads(self.output.rpartition("RESULT ")[2].splitlines()[0])

    def truth(self, rank=0):
        return json.loads((self.folder / f"truth-{rank}.json").read_text())

    def wait_for(self, condition, what):
        def check():
            result = condition()
            assert result or self.process.poll() is None, self.output[-3000:]
            return result

        return wait_until(check, what)

    def wait_for_server(self, port):
        """uvicorn says that it has started just before it listens."""
        self.wait_for(lambda: "Application startup complete" in self.output and is_listening(port), "the server")

    def reporter(self, other_than=0):
        def pid():
            for path in self.journals.glob("otel-llm-inference-*/reporter"):
                with contextlib.closing(Heartbeat.of(path.parent)) as heartbeat:
                    return (found := heartbeat.read().pid) not in (0, other_than) and found
            return None

        return self.wait_for(pid, "a reporter")

    def finish(self, code=0, healthy=True):
        try:
            assert self.process.wait(PATIENCE_SECONDS) == code, self.output[-3000:]
            wait_until(lambda: not any(self.journals.glob("otel-llm-inference-*")), "the reporter to end", 60)
        finally:
            self.kill()
        soundness.check_schema(self.telemetry)
        if healthy:
            soundness.check_health(self.telemetry, self.output)
        return self

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.collector.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def run_script(folder, text, *arguments, code=0, healthy=True, **options):
    (folder / "script.py").write_text(text)
    return Launch(folder, ["python", "script.py", *arguments], **options).finish(code, healthy)
