"""What the import clock says of a real import, against the interpreter's own clock and files."""

import json
import os
import subprocess
import sys

import pytest

SLOW = """
import time
time.sleep(0.3)
until = time.thread_time() + 0.2
while time.thread_time() < until:
    pass
import last
"""
PROGRAM = """
import json, time
from otel_llm_inference.patching import import_clock
import_clock.start(["slow"])
before = time.thread_time_ns()
import slow
on_cpu = time.thread_time_ns() - before
print(json.dumps([import_clock.stop()._asdict(), on_cpu]))
"""


def test_it_tells_cpu_time_from_waiting_and_source_from_bytecode(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    (tmp_path / "last.py").touch()
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    for without_bytecode in 1, 0:
        seen, on_cpu = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=variables))
        assert seen["on_cpu"] == pytest.approx(on_cpu, rel=0.25)
        assert seen["without_bytecode"] == without_bytecode
        assert seen["pause_place"] == f"after the import of slow began, and before {tmp_path}/slow.py:7"
