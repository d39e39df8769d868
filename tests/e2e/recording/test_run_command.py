"""The command gets its arguments, environment and signals, and its exit code comes back."""

import fcntl
import os
import select
import signal
import sys
import termios

import pytest

from e2e.recording.running import finish, run, shell, start
from otel_llm_inference.capture.startup import IDS_VARIABLE
from otel_llm_inference.launch import FOLDER_VARIABLE
from unit.report.reporting import figures, missing, section

WAIT = "echo ready; while :; do sleep 0.05; done"


def test_arguments_and_exit_code_pass_and_silence_is_explained(tmp_path):
    arguments = ["--", "--exporter", "--out", "two words", "--help"]
    result = run(tmp_path, *shell('printf "%s\\n" "$@"; exit 7'), "sh", *arguments)
    assert (result.returncode, result.stdout.splitlines()) == (7, arguments)
    assert not missing(section(result.stderr, "No data"), "PYTHONPATH", "OTEL_*", "otel-llm-inference doctor")
    assert not any((tmp_path / "recordings").iterdir())


def test_environment_points_only_at_the_receiver(tmp_path):
    dropped = dict.fromkeys(
        [
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
            "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL",
            "OTEL_EXPORTER_OTLP_HEADERS",
            FOLDER_VARIABLE,
            IDS_VARIABLE,
        ],
        "inherited",
    )
    others = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_TRACES_EXPORTER": "none",
        "OTEL_SERVICE_NAME": "mine",
        "OTEL_LLM_INFERENCE_JOURNAL_DIR": "journals",
        "NO_PROXY": "internal",
    }
    result = run(tmp_path, "env", env=dropped | others)
    seen = dict(line.split("=", 1) for line in result.stdout.splitlines())
    assert not dropped.keys() & seen.keys()
    assert seen["OTEL_EXPORTER_OTLP_ENDPOINT"].startswith("http://127.0.0.1:")
    assert (seen["OTEL_EXPORTER_OTLP_PROTOCOL"], seen["OTEL_TRACES_EXPORTER"]) == ("http/protobuf", "otlp")
    assert seen["OTEL_SERVICE_NAME"] == "mine"
    assert seen["no_proxy"] == seen["NO_PROXY"] == "internal,127.0.0.1"
    assert os.path.dirname(seen["OTEL_LLM_INFERENCE_JOURNAL_DIR"]) == str(tmp_path / "journals")
    assert (tmp_path / "journals").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [("no-such-command", 127, "Command not found: no-such-command"), ("serve.py", 126, "Put `python` before it")],
)
def test_a_command_that_cannot_run(tmp_path, command, code, message):
    (tmp_path / "serve.py").touch()
    result = run(tmp_path, "--", command)
    assert result.returncode == code
    assert message in result.stderr
    assert not (tmp_path / "recordings").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_is_passed_on(tmp_path, number):
    with start(tmp_path, *shell("echo ready; exec sleep 60")) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        result = finish(process)
    assert result.returncode == 128 + number
    assert str(128 + number) in figures(result.stderr)


COUNTS_INTERRUPTS = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print(signal.getsignal(signal.SIGINT) == signal.SIG_IGN, flush=True)
while True:
    print(signal.Signals(signal.sigwait([signal.SIGINT, signal.SIGUSR1])).name, flush=True)
"""


@pytest.mark.parametrize("is_ignored", [False, True], ids=["foreground", "in a script's background"])
def test_an_interrupt_arrives_once_from_the_terminal_or_from_kill(tmp_path, is_ignored):
    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_IGN if is_ignored else signal.SIG_DFL)

    keyboard, terminal = os.openpty()
    program = ["--", sys.executable, "-I", "-c", COUNTS_INTERRUPTS]
    with start(tmp_path, *program, stdin=terminal, prepare=take_terminal) as process:
        assert process.stdout.readline() == f"{is_ignored}\n"
        process.send_signal(signal.SIGSTOP)  # so that a second Ctrl-C could not merge with the first
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "SIGUSR1\n"
        process.send_signal(signal.SIGINT)
        assert select.select([process.stdout], [], [], 60)[0]
        assert process.stdout.readline() == "SIGINT\n"
    os.close(keyboard)
    os.close(terminal)


def test_a_signal_on_the_heels_of_another_is_passed_on(tmp_path):
    with start(tmp_path, *shell(f"trap '' USR2; trap 'echo marker' USR1; {WAIT}")) as process:
        assert process.stdout.readline() == "ready\n"
        for _ in range(15):
            process.send_signal(signal.SIGUSR2)
            process.send_signal(signal.SIGUSR1)
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.readline() == "marker\n"


def test_a_reporter_that_never_finishes_is_given_up_on(tmp_path):
    with start(tmp_path, *shell('mkdir "$OTEL_LLM_INFERENCE_JOURNAL_DIR/launch"')) as process:
        result = finish(process)
    assert result.returncode == 0
    assert str(tmp_path) in section(result.stderr, "Cut short")


def test_help_has_an_example(tmp_path):
    assert "otel-llm-inference run -- python serve.py" in run(tmp_path, "--help").stdout
