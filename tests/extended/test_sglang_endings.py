"""Ways in which SGLang's server ends, each of which takes a server of its own."""

import os
import signal
import subprocess
from contextlib import suppress

import pytest

from e2e.engines.test_sglang_server import Server, pytestmark  # noqa: F401


def play(folder, ending, code, *flags):
    with Server(folder, *flags) as server:
        try:
            server.wait_for(lambda: "ready to roll" in server.output, "the server")
            server.generate("only")
            ending(server)
            return server.finish(server.process.returncode if code is None else code).telemetry
        finally:
            server.own_collector.stop()


def detokenizer_of(server):
    return int(subprocess.check_output(["pgrep", "-P", str(server.process.pid), "-f", "detokenizer"]))


def test_a_detokenizer_that_raises_is_named_with_its_error(tmp_path):
    pids = []

    def poison(server):
        pids.append(detokenizer_of(server))
        with suppress(OSError):
            server.generate("poison")

    crash = play(tmp_path, poison, -signal.SIGKILL).span("crash")
    assert ([crash["process.pid"]], crash["error.type"]) == (pids, "OverflowError")


@pytest.mark.parametrize("tokenizer_workers", ["1", "2"])
def test_a_killed_detokenizer_is_named(tmp_path, tokenizer_workers):
    pids = []

    def kill(server):
        pids.append(detokenizer_of(server))
        os.kill(pids[0], signal.SIGKILL)

    telemetry = play(tmp_path, kill, -signal.SIGKILL, "--tokenizer-worker-num", tokenizer_workers)
    assert [each["process.pid"] for each in telemetry.spans("crash")] == pids


def test_a_signal_to_an_idle_server_is_no_crash(tmp_path):
    assert not play(tmp_path, lambda server: server.process.terminate(), 0).spans("crash")


def test_nor_is_one_to_all_its_processes(tmp_path):
    def stop(server):
        os.killpg(server.process.pid, signal.SIGTERM)
        server.process.wait()  # whether it drains or finds its children dead first

    assert not play(tmp_path, stop, None).spans("crash")


def test_tokenizer_workers(tmp_path):
    telemetry = play(tmp_path, lambda server: server.process.terminate(), 0, "--tokenizer-worker-num", "2")
    assert telemetry.span("request", {"request.id": "only"})["request.time.server"]
    assert not telemetry.spans("crash")
