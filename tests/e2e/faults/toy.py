"""Runs the toy engine, and finds its reporter."""

import os
import subprocess
from pathlib import Path

import pytest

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
        assert not [*self.journals.glob("*"), *records_in(self.blackbox)]


def on_a_disk(folder, options, code, temporary, variables=None, healthy=True):
    """Runs with a file system of its own at `disk`, which no other process sees."""
    namespace = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode and not os.environ.get("CI"):
        pytest.skip("this machine gives no mount namespaces")
    (folder / "disk").mkdir()
    prefix = [*namespace, "sh", "-c", f'mount -t tmpfs -o {options} none disk && exec "$@"', "sh"]
    variables = {"OTEL_LLM_INFERENCE_JOURNAL_DIR": folder / "disk", "TMPDIR": temporary, **(variables or {})}
    run = Toy(folder, code, variables, prefix)
    run.process.wait()
    wait_until(lambda: not processes_naming(folder), "the reporter to end", 60)
    return run.finish(healthy=healthy)


def processes_naming(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path] if f"{folder}/".encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


def records_in(box):
    """All that is there but the history, which every launch leaves."""
    return [each for each in box.glob("*") if each.name != "history"]


def blackbox(*arguments):
    command = [programs_of(None) / "otel-llm-inference", "blackbox", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)
