"""Our log lines, in a program whose stderr is a pipe that nobody reads."""

import subprocess
import sys

import pytest

from otel_llm_inference.log_backlog import MAX_RECORDS
from support.launching import PATIENCE_SECONDS

PROGRAM = """
import contextlib, logging, os, sys
from otel_llm_inference.log import backlog, logger
{setup}
os.set_blocking(2, False)
with contextlib.suppress(BlockingIOError):
    while True:
        os.write(2, b"\\n" * 4096)
os.set_blocking(2, True)
for number in range({lines}):
    logger.warning("line %d", number)
print("went on", flush=True)
if sys.stdin.read():
    backlog.flush(600)
"""
SETUPS = "", "logging.basicConfig()", "backlog.takes_all = True"


def start(setup, lines):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", PROGRAM.format(setup=setup, lines=lines)], text=True, **pipes)


@pytest.mark.parametrize("setup", SETUPS)
def test_lines_wait_for_room_in_order_and_those_beyond_the_limit_are_counted(setup):
    with start(setup, MAX_RECORDS + 5) as program:
        assert program.stdout.readline() == "went on\n"
        *lines, last = program.communicate("wait", PATIENCE_SECONDS)[1].strip().splitlines()
    assert [int(each.split()[-1]) for each in lines] == list(range(MAX_RECORDS))
    assert last.endswith("5 log lines were dropped while the log was full.")


@pytest.mark.parametrize("setup", SETUPS)
def test_a_program_whose_log_stays_full_exits_as_usual(setup):
    with start(setup, 3) as program:
        program.stdin.close()
        assert program.wait(PATIENCE_SECONDS) == 0
