"""What the sampler says of real waits."""

import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from otel_llm_inference.capture import startup_waits
from otel_llm_inference.schema import waits
from support.launching import wait_until

SECONDS = 0.8
BUSY = waits.CPU, waits.CPU_WAIT  # which of the two depends on the host's load


def read_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rb") as file:
        threading.Timer(SECONDS, theirs.send, [b"\n"]).start()
        file.readline()


def read_socket_in_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(read_socket).result()


def run_program():
    subprocess.run(["sleep", str(SECONDS)], check=True)


def compute():
    until = time.thread_time() + SECONDS
    while time.thread_time() < until:
        pass


def sleep():
    time.sleep(SECONDS)


def sample(work):
    with startup_waits.sampled(found := {}):
        work()
    return found


@pytest.mark.parametrize(
    ("work", "kinds"),
    [
        (read_socket, [waits.NETWORK]),
        (read_socket_in_pool, [waits.NETWORK]),
        (run_program, [waits.SUBPROCESS]),
        (compute, BUSY),
        (sleep, [waits.OTHER]),
    ],
)
def test_a_wait_gets_its_kind_and_its_callers_line(work, kinds):
    found = sample(work)
    kind, place = max((key for key in found if work is compute or key[0] not in BUSY), key=found.get)
    assert kind in kinds
    assert place.startswith(f"{work.__name__} (")
    wait_until(lambda: "start-up sampler" not in str(threading.enumerate()), "the sampler to end", 30)


def test_a_thread_that_the_kernel_shows_in_uninterruptible_sleep_waits_for_the_disk(monkeypatch):
    """No test can make a real disk slow, so the state is a stand-in."""
    monkeypatch.setattr(startup_waits, "_state_of", lambda native_id: b"D")
    assert {kind for kind, _ in sample(sleep)} - {*BUSY} == {waits.DISK}


def test_an_inner_block_keeps_its_own_time():
    with startup_waits.sampled(outer := {}):
        inner = sample(run_program)
    assert waits.SUBPROCESS in {kind for kind, _ in inner} - {kind for kind, _ in outer}


def test_a_span_keeps_each_kinds_whole_time_and_only_the_longest_lines():
    rows = waits.bounded({(waits.CPU, f"line {at}"): at for at in range(1, 101)} | {(waits.DISK, "read"): 0.5})
    assert len(rows) == waits.MAX_PLACES + 2
    assert sum(seconds for kind, _, seconds in rows if kind == waits.CPU) == 5050
    assert {(waits.CPU, "line 100", 100), (waits.DISK, "read", 0.5)} <= set(rows)
