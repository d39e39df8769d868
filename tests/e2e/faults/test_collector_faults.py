"""The collector is down, refuses or never answers; and then it comes back."""

import pytest

from e2e.faults.toy import Toy

pytestmark = pytest.mark.engine
TWO_ROUNDS = """
from opentelemetry import trace
trace.get_tracer('app').start_span('theirs').end()
serve(['lost'])
pause('first')
serve(['kept'])
pause('second')
"""
NOTING_WAITS = """
from opentelemetry import trace
from otel_llm_inference import sdk_setup
from otel_llm_inference.capture.launch.reporter_process import ReporterProcess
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


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.parametrize("fault", ["down", "unavailable", "silent"])
def test_losses_are_counted_and_export_resumes(tmp_path, tokens, protocol, fault):
    with Toy(tmp_path, TWO_ROUNDS, {"OTEL_EXPORTER_OTLP_TIMEOUT": 1}, protocol=protocol, fault=fault) as run:
        run.wait_for(lambda: "spans were dropped" in run.output, "a failed export")
        run.collector.recover()
        run.wait_for(lambda: run.telemetry.exports, "metrics")
        run.release("first")
        run.release("second")
        run.finish(healthy=False)
    assert run.result == tokens
    assert run.telemetry.total("dropped", {"dropped.reason": "export_failed"}) > 0
    assert run.telemetry.samples("gen_ai.server.request.duration") == 2
    assert len(run.output.splitlines()) < 10, run.output
    run.wait_until_nothing_is_left()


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
