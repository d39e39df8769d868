"""The reporter's pipeline against collectors that reject, redirect, throttle, time out or limit a request's size."""

import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import requests
from google.protobuf.json_format import MessageToDict
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_llm_inference.report.load import otlp
from otel_llm_inference.report.load.decoding import Decoder
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.reporter.otel import answers, connection, periodic_reader, span_queue
from otel_llm_inference.reporter.otel.pipeline import Pipeline
from otel_llm_inference.reporter.otel.span import Span
from otel_llm_inference.schema import attr, metric
from otel_llm_inference.settings import Settings
from support.collector import Collector, Page
from support.launching import wait_until

pytestmark = pytest.mark.slow
HTTP, GRPC = "http/protobuf", "grpc"
SECRET = "hunter2hunter2"
DELTAS = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
IMPATIENT = {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"}
PROTOBUF = {"Content-Type": "application/x-protobuf"}
LOGIN = Page(302, {"Location": f"https://me:{SECRET}x@127.0.0.1/login/{SECRET}y?state={SECRET}z"})
WEB_PAGE = Page(200, {"Content-Type": "text/html"}, b"<html>Sign in</html>")
both_protocols = pytest.mark.parametrize("protocol", [HTTP, GRPC])


class Run:
    """A pipeline whose metrics are exported only when the test says so."""

    def __init__(self, collector):
        self.collector, self.pipeline = collector, Pipeline(1, Settings(history_megabytes=0), Path())
        [self.queue] = self.pipeline.spans.queues

    def put(self, *sizes):
        spans = [Span("s", 1, number, None, 0, 1, {"a": "x" * size}) for number, size in enumerate(sizes, 1)]
        self.queue.put(len(spans), lambda: spans, span_queue.Priority.ORDINARY)

    def send(self, *sizes):
        self.put(*sizes)
        self.queue.flush(60)

    def count(self, tokens, model="m"):
        with self.pipeline.metrics.lock:
            self.pipeline.metrics.add(metric.TOKENS, ((attr.MODEL, model),), tokens)

    def export(self):
        self.pipeline._meters[0].force_flush()

    def dropped(self, reason):
        return self.pipeline.metrics.snapshot()[metric.DROPPED][((attr.DROP_REASON, reason),)]

    def bodies(self, signal):
        return [each.body for each in self.collector.received if each.signal == signal]

    def span_ids(self):
        return [int(span.id, 16) for span in self.collector.telemetry.all_spans]

    def tokens(self):
        return [point.value for point in self.collector.telemetry.history("tokens")]


@pytest.fixture
def start(monkeypatch):
    for module in span_queue, periodic_reader:
        monkeypatch.setattr(module, "backoff_seconds", lambda _: 0.01)
    with ExitStack() as stack:

        def start(protocol=HTTP, fault=None, **variables):
            stack.callback((collector := Collector(protocol, fault)).stop)
            variables = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint,
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
                "OTEL_EXPORTER_OTLP_HEADERS": f"x-api-key={SECRET}",
                "OTEL_METRIC_EXPORT_INTERVAL": "999999999",
            } | variables
            stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
            run = Run(collector)
            stack.callback(run.pipeline.shut_down, 60, True)
            stack.callback(collector.recover)  # or the last export would warn during the next test
            return run

        yield start


def warnings(caplog, words):
    return [line for line in caplog.messages if words in line]


@both_protocols
def test_the_standard_variables_apply(start, caplog, protocol):
    run = start(protocol, OTEL_EXPORTER_OTLP_COMPRESSION="gzip", OTEL_EXPORTER_OTLP_METRICS_HEADERS="x-api-key=other")
    run.send(1, 1)
    run.count(5)
    run.export()
    assert (run.span_ids(), run.tokens(), caplog.messages) == ([1, 2], [5], [])
    assert [each.headers["x-api-key"] for each in run.collector.received] == [SECRET, "other"]
    assert protocol == GRPC or run.collector.received[0].headers["content-encoding"] == "gzip"


@pytest.mark.parametrize(
    ("protocol", "fault", "cause"),
    [
        (HTTP, "rejecting", "a rejection: the key *** is over quota\\x1b"),
        (GRPC, "rejecting", "a rejection: the key *** is over quota\\x1b"),
        (HTTP, LOGIN, "302 Found, a redirect to a page of https://127.0.0.1, and"),
        (HTTP, WEB_PAGE, "200 OK with a web page"),
        (HTTP, Page(200, {}, b"\n<!doctype html>"), "200 OK with a web page"),
        (HTTP, Page(401, {"Content-Type": "text/plain"}, SECRET.encode() * 2), "401 Unauthorized. Give its cred"),
        (HTTP, Page(400, PROTOBUF, Status(message=f"bad {SECRET}").SerializeToString()), "400 Bad Request: bad ***"),
        (GRPC, "refusing", "INVALID_ARGUMENT: no"),
    ],
)
def test_what_is_not_taken_is_counted_and_its_cause_named_once(start, caplog, protocol, fault, cause):
    run = start(protocol, fault, **DELTAS)
    run.collector.reason = f"the key {SECRET} is over quota\x1b"
    for _ in range(2):
        run.send(1, 1, 1)
        run.count(5)
        run.export()
    for words in "3 spans were dropped", "metric points are not getting through":
        [warning] = warnings(caplog, words)
        assert cause in warning
    assert SECRET not in caplog.text
    run.collector.recover()
    run.export()
    seen = run.collector.telemetry
    assert (run.tokens(), seen.total("dropped", {"dropped.reason": "export_failed"})) == ([10], 6)
    assert seen.total("dropped", {"dropped.reason": "metrics_refused"}) == 0  # the deltas have caught up


@pytest.mark.parametrize(
    "page",
    [
        Page(200, PROTOBUF, ExportTraceServiceResponse(partial_success={"rejected_spans": 2}).SerializeToString()),
        Page(200, {"Content-Type": "application/json"}, b'{"partialSuccess": {"rejectedSpans": "2"}, "more": 1}'),
    ],
)
def test_only_the_rejected_part_is_counted_and_nothing_is_sent_again(start, page):
    run = start(HTTP, page)
    run.send(1, 1, 1)
    assert (run.dropped("export_failed"), run.collector.requests) == (2, 1)


@pytest.mark.parametrize("body", [b"{}", b"[]", b'{"partialSuccess": {"errorMessage": "only a warning"}}', b""])
def test_a_vendors_json_is_a_success(start, caplog, body):
    run = start(HTTP, Page(202, {"Content-Type": "application/json"}, body))
    run.send(1)
    assert (run.dropped("export_failed"), caplog.messages) == (0, [])


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_no_redirect_is_followed(start, status):
    elsewhere = start().collector
    run = start(HTTP, Page(status, {"Location": f"{elsewhere.endpoint}/v1/traces"}))
    run.send(1)
    assert (run.dropped("export_failed"), elsewhere.requests) == (1, 0)


def test_a_credential_providers_session_is_used_and_its_token_is_not_printed(start, caplog, monkeypatch):
    session = requests.Session()
    session.headers["Authorization"] = "Bearer minted-at-run-time"
    provider, real = SimpleNamespace(load=lambda: lambda: session), connection.entry_points
    monkeypatch.setattr(connection, "entry_points", lambda **by: [provider] if "name" in by else real(**by))
    run = start(HTTP, "rejecting", OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER="ours")
    run.collector.reason = "minted-at-run-time has expired"
    run.send(1)
    assert run.collector.received[0].headers["authorization"] == "Bearer minted-at-run-time"
    assert warnings(caplog, "a rejection: *** has expired")


@both_protocols
def test_nothing_is_sent_during_the_wait_that_the_collector_asks_for(start, caplog, protocol):
    run = start(protocol, "throttling")
    run.collector.retry_after = 250
    run.put(1)
    run.export()
    wait_until(lambda: len(warnings(caplog, "will be sent again")) == 2, "both to be throttled", 60)
    run.collector.recover()
    run.pipeline.flush(1.5)  # many times the usual wait before a retry
    assert (run.collector.requests, run.queue.unsent, run.dropped("export_failed")) == (2, 1, 0)


@both_protocols
def test_after_that_wait_everything_arrives_even_at_exit(start, protocol):
    run = start(protocol, "throttling", **DELTAS)
    run.put(1, 1)
    run.count(5)
    run.export()
    wait_until(lambda: run.bodies("traces"), "the spans to be throttled", 60)
    run.collector.recover()
    run.count(2)
    assert run.pipeline.drain(lambda: True)
    run.pipeline.shut_down(60, has_ended=True)
    assert (run.span_ids(), sum(run.tokens()), run.collector.telemetry.total("end_mark")) == ([1, 2], 7, 1)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "120"}, 120),
        ({"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT", "Date": "Fri, 31 Dec 1999 23:58:29 GMT"}, 90),
        ({"Retry-After": "Sun Nov  6 08:49:37 2044"}, 37),  # with no Date, by our clock
        ({"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT"}, 0),
        ({"Retry-After": "86400"}, answers.MAX_RETRY_SECONDS),
        *(({"Retry-After": text}, 0) for text in ("soon", "-5", "nan", "", "Fri, 31 Dec 99999999999 23:59:59 GMT")),
    ],
)
def test_retry_after(monkeypatch, headers, seconds):
    monkeypatch.setattr(answers, "time", SimpleNamespace(time=lambda: 2362034940))
    answer = requests.Response()
    answer.status_code, answer.request = 503, requests.Request("POST", "http://127.0.0.1/").prepare()
    answer.headers.update(headers)
    failure = answers.of_http(answer, "traces")
    assert (failure.kind, failure.retry_seconds) == ("unavailable", seconds)


def test_retry_info_in_the_trailer_that_the_sdk_reads():
    trailers = [("google.rpc.retryinfo-bin", RetryInfo(retry_delay={"nanos": 5 * 10**8}).SerializeToString())]
    error = SimpleNamespace(code=lambda: StatusCode.RESOURCE_EXHAUSTED, details=str, trailing_metadata=lambda: trailers)
    failure = answers.of_grpc_error(error, "traces")
    assert (failure.kind, failure.retry_seconds) == ("unavailable", 0.5)


@both_protocols
def test_a_large_batch_is_halved_down_to_the_one_item_that_cannot_go(start, caplog, protocol):
    run = start(protocol, **DELTAS)
    run.collector.max_bytes = 2000
    run.send(*[200] * 40, 3000, *[200] * 40)
    assert (run.span_ids(), run.dropped("export_failed")) == ([*range(1, 41), *range(42, 82)], 1)
    for model in *map(str, range(100)), "x" * 3000:
        run.count(1, model)
    run.export()
    run.export()
    totals = Counter()
    for point in run.collector.telemetry.history("tokens"):
        totals[point.attributes[attr.MODEL]] += point.value
    assert totals == dict.fromkeys(map(str, range(100)), 1)
    assert run.dropped("metrics_refused") == 2  # that series, in each export
    for items in "1 span was", "1 metric point was":
        [warning] = warnings(caplog, f"{items} dropped")
        assert "Raise the limit on a request's size" in warning


def test_a_spent_quota_is_not_asked_about_every_span(start):
    run = start(GRPC)
    run.collector.max_bytes = 0
    run.send(*[10] * 512)
    assert (run.dropped("export_failed"), run.collector.requests) == (512, 10)


@both_protocols
def test_spans_that_timed_out_are_sent_again_unchanged(start, protocol):
    run = start(protocol, "late", **IMPATIENT)
    run.put(1, 1)
    wait_until(run.span_ids, "the first copy", 60)
    run.queue.put(1, lambda: [Span("s", 1, 9, None, 0, 1, {})], span_queue.Priority.INCIDENT)
    run.collector.recover()
    run.queue.flush(60)
    assert run.bodies("traces")[0] == run.bodies("traces")[1]
    assert (set(run.span_ids()), run.dropped("export_failed")) == ({1, 2, 9}, 0)


@both_protocols
def test_deltas_that_timed_out_are_sent_again_unchanged_and_the_report_counts_them_once(start, protocol):
    run = start(protocol, "late", **IMPATIENT, **DELTAS)
    run.count(5)
    while not run.tokens():
        run.export()
    run.collector.recover()
    run.count(2)
    while run.tokens()[-1] == 5:
        run.export()
    assert run.bodies("metrics")[0] == run.bodies("metrics")[1]
    recorded = Recorded()
    for body in run.bodies("metrics"):
        Decoder(recorded).add(otlp.from_json(MessageToDict(ExportMetricsServiceRequest.FromString(body))))
    recorded.finish()
    assert recorded.totals.sum(metric.TOKENS) == 7


def test_deltas_that_timed_out_are_not_folded_into_the_next_when_their_copy_is_refused(start):
    run = start(HTTP, "late", **IMPATIENT, **DELTAS)
    run.count(5)
    while not run.tokens():
        run.export()
    run.collector.fault = "refusing"
    run.count(2)
    run.export()
    run.collector.recover()
    run.export()
    assert run.tokens()[:2] == [5, 2]


def test_cumulative_totals_that_failed_give_way_to_newer_ones(start):
    run = start(HTTP, "unavailable")
    run.count(5)
    run.export()
    run.collector.recover()
    run.count(2)
    run.export()
    assert (run.tokens(), run.dropped("metrics_refused")) == ([7], 0)


def test_an_sdk_whose_grpc_client_has_moved_is_named_and_still_sends(start, caplog, monkeypatch):
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    class Newer:
        def __init__(self, **options):
            inner = OTLPSpanExporter(**options)
            self.export, self.shutdown = inner.export, inner.shutdown

    monkeypatch.setattr(sys.modules[OTLPSpanExporter.__module__], "OTLPSpanExporter", Newer)
    run = start(GRPC)
    run.send(1)
    assert run.span_ids() == [1]
    assert len(warnings(caplog, "SDK has changed the gRPC exporter's `_client`, so a collector's rejections")) == 1
