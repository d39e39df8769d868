"""Runs the toy engine, and finds its reporter."""

import subprocess
from pathlib import Path

from support.launching import PROGRAMS, Launch, programs_of, wait_until


class Toy(Launch):
    def __init__(self, folder, code, variables=None, prefix=(), **options):
        launcher = ["opentelemetry-instrument"] if options.pop("launcher", True) else []
        command = [*prefix, *launcher, "python", PROGRAMS / "toy_engine.py", code]
        variables = {"PYTHONPATH": PROGRAMS, **(variables or {})}
        super().__init__(folder, command, variables=variables, launcher=False, **options)

    def reach(self, name):
        self.wait_for((self.folder / f"{name}.reached").exists, name)

    def release(self, name):
        (self.folder / f"{name}.go").touch()

    def wait_until_nothing_is_left(self):
        wait_until(lambda: not processes_naming(self.folder), "every process to end", 30)
        assert not list(self.journals.glob("*")) + list(self.blackbox.glob("*"))


def processes_naming(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path] if f"{folder}/".encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


def blackbox(*arguments):
    command = [programs_of(None) / "otel-llm-inference", "blackbox", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)
