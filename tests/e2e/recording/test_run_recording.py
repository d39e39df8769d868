"""What the receiver accepts, and what ends up on disk."""

import gzip
import http.client
import resource
import stat
import subprocess
import zlib
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from e2e.recording.running import TIMEOUT, finish, run, shell, start
from support.recordings import spans
from unit.report.reporting import figures, missing, section

SDK_PROGRAM = """
from opentelemetry import trace
tracer = trace.get_tracer("app")
with tracer.start_as_current_span("outer", kind=trace.SpanKind.SERVER) as outer:
    tracer.start_span("inner", links=[trace.Link(outer.get_span_context())], attributes={"spanId": 5}).end()
print("%032x %016x" % outer.get_span_context()[:2])
"""


def export_of(name: str, padding: int = 0) -> bytes:
    request = ExportTraceServiceRequest()
    request.resource_spans.add().scope_spans.add().spans.add(name=name, trace_state="x" * padding)
    return request.SerializeToString()


@contextmanager
def receiving(folder, *arguments, **options):
    """Yields a run whose command only waits, and a function that posts to its receiver."""
    waiting = shell('echo "$OTEL_EXPORTER_OTLP_ENDPOINT"; cat')
    with start(folder, "--out", "out", *arguments, *waiting, stdin=subprocess.PIPE, **options) as process:
        address = urlsplit(process.stdout.readline().strip()).netloc

        def post(body, path="/v1/traces", encoding="identity", content_type="application/x-protobuf"):
            with closing(http.client.HTTPConnection(address, timeout=TIMEOUT)) as connection:
                connection.request("POST", path, body, {"Content-Type": content_type, "Content-Encoding": encoding})
                return connection.getresponse().status

        yield process, post


def test_the_sdks_spans_are_recorded_as_otlp_json(tmp_path):
    # A bare `python` is ours, although the virtual environment is not active.
    result = run(tmp_path, "--", "python", "-c", SDK_PROGRAM, env={"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"})
    (recording,) = (tmp_path / "recordings").iterdir()
    trace_id, span_id = result.stdout.split()
    inner, outer = spans(recording)
    assert (outer["traceId"], outer["spanId"], outer["kind"]) == (trace_id, span_id, 2)
    assert inner["parentSpanId"] == inner["links"][0]["spanId"] == span_id
    assert inner["attributes"] == [{"key": "spanId", "value": {"intValue": "5"}}]
    assert inner["startTimeUnixNano"].isdecimal()
    assert stat.S_IMODE(recording.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in recording.iterdir()} == {0o600}
    assert not missing(section(result.stderr, "No data"), "otel-llm-inference doctor")
    assert f"recordings/{recording.name}" in section(result.stderr, "Recording")


def test_bad_exports_are_refused_and_counted(tmp_path):
    with receiving(tmp_path) as (process, post):
        assert post(b"\xff\xff") == 400
        assert post(gzip.compress(export_of("torn"))[:-4], encoding="gzip") == 400
        assert post(gzip.compress(bytes(65 << 20), 1), encoding="gzip") == 413
        assert post(b"{}", content_type="application/json") == 415
        assert post(export_of("astray"), path="/v1/profiles") == 404
        assert post(zlib.compress(export_of("deflated")), encoding="deflate") == 200
        result = finish(process)
    assert [span["name"] for span in spans(tmp_path / "out")] == ["deflated"]
    assert [figures(line) for line in result.stderr.splitlines() if "damaged" in line] == [["2"]]
    assert "Traceback" not in result.stderr


def test_the_cap_keeps_the_first_and_the_newest(tmp_path):
    with receiving(tmp_path, "--max-megabytes", "1") as (process, post):
        for number in range(100):
            post(export_of(str(number), padding=30_000))
        post(export_of("larger than the cap", padding=2 << 20))
        result = finish(process)
    kept = [int(span["name"]) for span in spans(tmp_path / "out")]
    assert kept == [0, 1, *range(102 - len(kept), 100)]
    assert 0.8 * 2**20 < sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) <= 2**20
    assert not missing(section(result.stderr, "Recording"), str(101 - len(kept)), "--max-megabytes 1")


def test_a_failed_write_leaves_whole_lines_and_is_reported(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    with receiving(tmp_path, prepare=limit_files) as (process, post):
        for name, padding in ("before", 0), ("too long", 2 << 20), ("after", 0):
            post(export_of(name, padding))
        result = finish(process)
    assert [span["name"] for span in spans(tmp_path / "out")] == ["before", "after"]
    assert not missing(section(result.stderr, "Recording"), "1", "File too large")


def test_an_earlier_recording_is_never_overwritten(tmp_path):
    earlier = tmp_path / "out" / "traces-000001.jsonl"
    earlier.parent.mkdir()
    earlier.write_text("{}\n")
    result = run(tmp_path, "--out", "out", *shell("echo ran"))
    assert (result.returncode, result.stdout, earlier.read_text()) == (2, "", "{}\n")
    assert "out is not empty" in result.stderr
