"""The collector is down, refuses or never answers; and then it comes back."""

import re
import time

import pytest

from e2e.faults.toy import Toy

pytestmark = pytest.mark.engine
SPANS_DROPPED = "(span was|spans were) dropped"
TWO_ROUNDS = """
from opentelemetry import trace
trace.get_tracer('app').start_span('theirs').end()
serve(['early'])
pause('first')
serve(['late'])
pause('second')
"""
NOTING_WAITS = """
from opentelemetry import trace
from otel_llm_inference.otel_setup import sdk_setup
from otel_llm_inference.launch.reporter_process import ReporterProcess
def note_waits(finish=ReporterProcess.finish, run=sdk_setup.run_briefly):
    ReporterProcess.finish = lambda self, seconds: (print('WAIT', seconds), finish(self, seconds))
    sdk_setup.run_briefly = lambda *jobs, seconds: (print('WAIT', seconds), run(*jobs, seconds=seconds))
note_waits()
serve()
trace.get_tracer('app').start_span('theirs').end()
"""


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("plain"), "serve(['x']); serve(['y'])", launcher=False).finish().result


def through_a_fault(folder, protocol, fault, has_failed, variables=None):
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": 1, **(variables or {})}
    with Toy(folder, TWO_ROUNDS, variables, protocol=protocol, fault=fault) as run:
        run.reach("first")
        has_failed(run)
        run.collector.recover()
        run.wait_for(lambda: run.telemetry.exports, "metrics")
        run.release("first")
        run.release("second")
        run.finish(healthy=False)
    assert run.telemetry.samples("gen_ai.server.request.duration") == 2
    assert len(run.output.splitlines()) < 10, run.output
    run.wait_until_nothing_is_left()
    return run


def several_timeouts(run):
    run.wait_for(lambda: "are not getting through" in run.output, "a failed export")
    time.sleep(4)


def a_loss(run):
    run.wait_for(lambda: re.search(SPANS_DROPPED, run.output), "a loss")


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.parametrize("fault", ["down", "unavailable", "silent"])
def test_spans_wait_out_an_outage(tmp_path, tokens, protocol, fault):
    run = through_a_fault(tmp_path, protocol, fault, several_timeouts)
    assert run.result == tokens
    assert [span["request.id"] for span in run.telemetry.spans("request")] == ["early", "late"]
    assert run.telemetry.total("dropped") == 0


@pytest.mark.parametrize(
    ("protocol", "fault", "room", "cause"),
    [
        ("http/protobuf", "rejecting", 99, "over quota"),
        ("grpc", "refusing", 99, "INVALID_ARGUMENT"),
        ("grpc", "down", 3, "UNAVAILABLE"),
    ],
)
def test_spans_that_are_refused_or_do_not_fit_are_counted(tmp_path, protocol, fault, room, cause):
    run = through_a_fault(
        tmp_path, protocol, fault, a_loss if room > 6 else several_timeouts, {"OTEL_BSP_MAX_QUEUE_SIZE": room}
    )
    seen = run.telemetry
    arrived = sum(span.name.startswith("llm_inference.") for span in seen.all_spans)
    failed, shed = (seen.total("dropped", {"dropped.reason": each}) for each in ("export_failed", "queue_full"))
    assert 0 < failed == seen.total("spans") - arrived - shed
    assert re.search(f"{SPANS_DROPPED}.*{cause}", run.output)


def test_deltas_that_did_not_arrive_are_sent_again(tmp_path):
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": 1, "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
    with Toy(tmp_path, TWO_ROUNDS, variables, fault="unavailable") as run:
        several_timeouts(run)
        run.collector.recover()
        run.release("first")
        run.release("second")
        run.finish(healthy=False)
    durations = [
        point for export in run.telemetry.exports for point in export if point.name.endswith("request.duration")
    ]
    assert sum(point.count for point in durations) == 2


def test_a_slow_collector_gets_everything_and_the_crash_first_while_the_engines_output_closes(tmp_path):
    code = "for first in range(0, 1500, 100): serve([str(first + at) for at in range(100)])\n"
    code += "import os; serve(in_step=at(3, lambda: os.kill(os.getpid(), 9)))"
    with Toy(tmp_path, code, prefix=["sh", "-c", '"$@" 2>&1 | cat', "sh"]) as run:
        run.collector.delay = 1
        run.wait_for(lambda: run.process.poll() is not None, "the end of the pipe")
        assert len(run.telemetry.spans("request")) < 1503
        run.finish(healthy=False)
    seen = run.telemetry
    assert (len(seen.spans("request")), seen.total("end_mark"), seen.total("crashes")) == (1503, 1, 1)
    assert seen.all_spans.index(seen.span("crash")) < len(seen.all_spans) / 2
    assert "goes on for up to 5 minutes" in run.output


@pytest.mark.parametrize(("protocol", "fault"), [("http/protobuf", "silent"), ("grpc", "down")])
def test_exit_does_not_wait_for_the_exporters_timeout(tmp_path, tokens, protocol, fault):
    """The timeout is far longer than this test's patience, so only an exit that gives up can pass."""
    with Toy(tmp_path, TWO_ROUNDS, {"OTEL_EXPORTER_OTLP_TIMEOUT": 9999}, protocol=protocol, fault=fault) as run:
        run.release("first")
        run.release("second")
        assert run.finish(healthy=False).result == tokens
    run.wait_until_nothing_is_left()


def test_the_waits_for_the_reporter_and_the_programs_own_sdk_share_one_limit(tmp_path):
    """Reads what each wait is allowed, and no clock: a slow machine only leaves the second less."""
    run = Toy(tmp_path, NOTING_WAITS, fault="silent").finish(healthy=False)
    first, second = (float(line.split()[1]) for line in run.output.splitlines() if line.startswith("WAIT"))
    assert first + second < 5
