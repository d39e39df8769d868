"""Sends one span to the endpoint in force, in the way that the reporter does."""

import json
import os
import subprocess
import sys

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider, sampling

from otel_llm_inference.doctor import Check
from otel_llm_inference.otel_setup import injected_sdk, sdk_setup
from otel_llm_inference.redaction import redacted
from otel_llm_inference.reporter.otel.connection import connect, otlp_setting

NAME = "otel-llm-inference doctor"
SECONDS = 5.0
_REINSTALL = "Install otel-llm-inference again, with its dependencies."
_PROGRAM = """\
import json, sys
sys.path[:] = sys.argv[1:]
from otel_llm_inference.doctor.endpoint import send_test_span
print(json.dumps(send_test_span()))
"""


def check() -> Check:
    """An injected SDK is already imported here, so the span is then sent from a process with the reporter's path."""
    if not injected_sdk.folders(sys.path):
        return send_test_span()
    command = [sys.executable, "-S", "-c", _PROGRAM, *injected_sdk.reporter_path()]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = redacted(done.stderr.strip().rpartition("\n")[2]) or f"exit code {done.returncode}"
        return Check("problem", f"A process like the reporter's failed, so no test span was sent: {cause}.", _REINSTALL)
    return Check(*json.loads(done.stdout.splitlines()[-1]))


def send_test_span() -> Check:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    protocol = otlp_setting("traces", "PROTOCOL") or sdk_setup.DEFAULTS["OTEL_EXPORTER_OTLP_PROTOCOL"]
    span = _test_span()
    try:
        connection = connect("traces", protocol, None if otlp_setting("traces", "TIMEOUT") else SECONDS)
        failure = connection.send(encode_spans([span]).SerializeToString())
        connection.shutdown()
    except sdk_setup.SdkChanged as change:
        return Check("problem", f"{change} No test span was sent.", change.FIX)
    except ImportError as error:
        return Check("problem", f"The exporter cannot be imported, so no test span was sent: {error}.", _REINSTALL)
    except Exception as error:
        text = f"The exporter could not be set up, so no test span was sent: {redacted(str(error))}."
        return Check("problem", text, "Correct the OTEL_EXPORTER_OTLP_* variables.")
    if failure:
        return Check("problem", f"{connection.name} did not accept a test span: {failure.cause}.", failure.fix)
    trace_id = span.context.trace_id if span.context else 0
    return Check("ok", f"{connection.name} accepted a test span, in trace {trace_id:032x}")


def _test_span() -> ReadableSpan:
    service = {} if sdk_setup.service_is_named() else {"service.name": sdk_setup.DEFAULT_SERVICE_NAME}
    provider = TracerProvider(sampling.ALWAYS_ON, Resource.create(service), shutdown_on_exit=False)
    span = provider.get_tracer(NAME).start_span(NAME)
    span.end()
    assert isinstance(span, ReadableSpan)
    return span
