"""The command gets its arguments, environment and signals, and its exit code comes back."""

import fcntl
import os
import select
import signal
import termios

import pytest

from e2e.recording.running import finish, run, shell, start
from otel_llm_inference.capture.launch import FOLDER_VARIABLE
from otel_llm_inference.capture.startup import IDS_VARIABLE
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


def test_a_journal_folder_that_cannot_be_made_stops_the_run_only_if_the_user_named_it(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path, "true", env={"OTEL_LLM_INFERENCE_BLACKBOX_DIR": "file/box"}).returncode == 0
    result = run(tmp_path, "true", env={"OTEL_LLM_INFERENCE_JOURNAL_DIR": "file/journals"})
    assert (result.returncode, "Cannot make a folder for journals" in result.stderr) == (2, True)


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


def test_in_the_foreground_interrupts_are_left_to_the_terminal(tmp_path):
    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    keyboard, terminal = os.openpty()
    script = shell(f"trap 'echo interrupted; exit 3' INT; trap 'echo marker' USR1; {WAIT}")
    with start(tmp_path, *script, stdin=terminal, prepare=take_terminal) as process:
        assert process.stdout.readline() == "ready\n"
        # Our share of a Ctrl-C, alone. Had it been passed on, it would be ahead of the marker.
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "marker\n"
        os.write(keyboard, b"\x03")
        result = finish(process)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout) == (3, "interrupted\n")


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
