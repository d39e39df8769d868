"""Starts benchmark programs through the tests' launcher, and reads what their processes use."""

import json
import os
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.launching import CHECKOUT, QUIET, RIG, Launch, programs_of

PROGRAMS = Path(__file__).parent / "programs"


@contextmanager
def launched(program, *arguments, environment=None, variables=None, launcher=True):
    chosen = {
        "PYTHONPATH": f"{PROGRAMS}{os.pathsep}{RIG}" if environment == "vllm" else PROGRAMS,
        "OTEL_METRIC_EXPORT_INTERVAL": None,
        "VLLM_ALLOW_INSECURE_SERIALIZATION": 1,  # to ask the engine's process for its id
        **(variables or {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for pipe in "orders", "answers":
            os.mkfifo(Path(folder, pipe))
        with Launch(Path(folder), ["python", PROGRAMS / program, *arguments], environment, chosen, launcher) as run:
            run.spans = Counter()  # received and counted by name, but not kept
            run.telemetry.add_spans = lambda request: run.spans.update(
                span.name for group in request.resource_spans for scope in group.scope_spans for span in scope.spans
            )
            yield run


def scheduler_results(program, *arguments):
    """The rows that a program prints, which drives vLLM's scheduler with the tests' helpers."""
    variables = os.environ | QUIET | {"PYTHONPATH": f"{CHECKOUT / 'tests'}{os.pathsep}{RIG}"}
    command = [programs_of("vllm") / "python", PROGRAMS / program, *map(str, arguments)]
    lines = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return [line.split("|")[1:] for line in lines if line.startswith("RESULT|")]


class Loaded:
    """An engine that runs rounds of load when told to."""

    def __init__(self, run, stack: ExitStack):
        self.run = run
        self._orders = stack.enter_context(open(os.open(run.folder / "orders", os.O_RDWR), "w", buffering=1))  # noqa: SIM115
        self._answers = stack.enter_context(open(os.open(run.folder / "answers", os.O_RDWR | os.O_NONBLOCK)))  # noqa: SIM115
        self.pid = self.answer()

    def order(self, batch, seconds):
        print(json.dumps({"batch": batch, "seconds": seconds}), file=self._orders)

    def answer(self):
        return json.loads(self.run.wait_for(self._answers.readline, "an answer"))


@contextmanager
def loaded(*arguments, **options):
    with launched(*arguments, **options) as run:
        with ExitStack() as stack:
            yield Loaded(run, stack)
        run.finish()


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid, *kinds):
    """The sum of these lines of its status."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(kinds)) / 1024
