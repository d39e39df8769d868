"""Start-ups of the real SGLang that fail. Its own log has the truth."""

import pytest

from e2e.engines.test_sglang_server import Server, pytestmark  # noqa: F401
from otel_llm_inference.redaction import HIDDEN


@pytest.mark.parametrize(
    ("flags", "role"),
    [
        pytest.param(["--load-format", "safetensors"], "engine_core", id="the scheduler finds no weights"),
        pytest.param(["--model-path", "/no/such/model"], None, id="there is no such model"),
        pytest.param(["--no-such-flag"], None, id="a flag is unknown"),
    ],
)
def test_the_first_error_is_on_the_startup_span(tmp_path, flags, role):
    with Server(tmp_path, *flags) as server:
        try:
            failed = server.finish(server.process.wait()).telemetry.span("startup")
        finally:
            server.own_collector.stop()
    words = failed.error.splitlines()[0].partition(HIDDEN)[0]  # the server's key is `test`, which is in its paths
    assert [line for line in server.output.splitlines() if words in line and "[otel-llm-inference]" not in line]
    assert failed["error.type"] not in ("unfinished", "killed", "EOFError")
    assert failed.get("role") == role
