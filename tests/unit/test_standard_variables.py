"""Bad values of the standard variables, judged by what the real SDK then does."""

import logging
import os
from contextlib import ExitStack
from unittest import mock

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk import environment_variables
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.util.re import parse_env_headers

from otel_llm_inference.doctor import variables
from otel_llm_inference.otel_setup import standard_variables
from otel_llm_inference.redaction import redacted
from support.collector import Collector

OTLP = "OTEL_EXPORTER_OTLP_"
SECRET = "hunter2"


@pytest.fixture(scope="module")
def collectors():
    with ExitStack() as stack:
        made = {protocol: Collector(protocol) for protocol in ("http/protobuf", "grpc")}
        for collector in made.values():
            stack.callback(collector.stop)
        yield made


@pytest.fixture
def correct(caplog):
    """Returns what was logged, by a process and then by a child of it."""

    def run(**given):
        os.environ.update(given)
        standard_variables.correct()
        standard_variables.correct()
        return caplog.messages

    with mock.patch.dict(os.environ, clear=True), caplog.at_level(logging.WARNING):
        yield run


def span_arrives(collector):
    assert os.environ[f"{OTLP}ENDPOINT"] == collector.endpoint
    before, tracers = len(collector.telemetry.all_spans), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(
        BatchSpanProcessor(GrpcExporter() if collector.protocol == "grpc" else OTLPSpanExporter())
    )
    tracers.get_tracer("app").start_span("mine").end()
    tracers.shutdown()
    MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())], shutdown_on_exit=False).shutdown()
    return len(collector.telemetry.all_spans) == before + 1


def test_doctor_checks_every_variable_of_the_sdk():
    declared = {value for name, value in vars(environment_variables).items() if name.lstrip("_").startswith("OTEL_")}
    unread = {name for name in declared if "ZIPKIN" in name or "PROMETHEUS" in name} | {"OTEL_LOG_LEVEL"}
    assert declared - unread - set(variables.NAMES) == set()


def test_nonsense_in_any_variable_gets_one_message_from_doctor(correct, caplog):
    free_text = {"OTEL_SERVICE_NAME", "OTEL_TRACES_SAMPLER_ARG", f"{OTLP}LOGS_ENDPOINT"}  # no logs are sent
    with mock.patch("otel_llm_inference.otel_setup.standard_variables.entry_points") as search:  # for speed
        search.return_value.names = set()
        for variable in set(variables.NAMES) - free_text:
            os.environ.clear()
            caplog.clear()
            os.environ[variable] = "no such thing"
            variables.correct_all()
            assert [variable in message for message in caplog.messages] == [True], variable


@pytest.mark.parametrize(
    ("protocol", "variable", "value", "messages"),
    [
        ("http/protobuf", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "9999", 1),
        ("http/protobuf", "OTEL_BSP_MAX_QUEUE_SIZE", "100", 0),  # below the default batch
        ("http/protobuf", "OTEL_BSP_MAX_QUEUE_SIZE", "0", 1),
        ("http/protobuf", "OTEL_BSP_MAX_QUEUE_SIZE", "9" * 30, 0),
        ("http/protobuf", "OTEL_BSP_SCHEDULE_DELAY", "9" * 30, 0),
        ("http/protobuf", "OTEL_BSP_EXPORT_TIMEOUT", "", 0),
        ("http/protobuf", "OTEL_ATTRIBUTE_COUNT_LIMIT", "-1", 1),
        ("http/protobuf", "OTEL_METRIC_EXPORT_INTERVAL", "inf", 0),
        ("http/protobuf", "OTEL_METRIC_EXPORT_TIMEOUT", "0", 1),
        ("http/protobuf", "OTEL_METRICS_EXEMPLAR_FILTER", "ALWAYS_OFF", 0),
        ("http/protobuf", "OTEL_RESOURCE_ATTRIBUTES", f"a=b,{SECRET},", 1),
        ("http/protobuf", "OTEL_SERVICE_NAME", "caf\udce9", 1),
        ("http/protobuf", f"{OTLP}TIMEOUT", "nan", 1),
        ("http/protobuf", f"{OTLP}TIMEOUT", "inf", 0),
        ("http/protobuf", f"{OTLP}HEADERS", f"Authorization: Bearer {SECRET}", 1),
        ("http/protobuf", f"{OTLP}TRACES_HEADERS", f"a={SECRET}%0Ab", 1),
        ("http/protobuf", f"{OTLP}METRICS_HEADERS", f"a={SECRET}%E2%82%AC", 1),
        ("http/protobuf", f"{OTLP}HEADERS", f"Authorization=Bearer {SECRET}\n", 0),
        ("grpc", f"{OTLP}HEADERS", f"a!={SECRET}", 1),
        ("grpc", f"{OTLP}COMPRESSION", "none", 0),
        ("grpc", f"{OTLP}TRACES_COMPRESSION", "deflate", 1),
        ("grpc", "OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES", "UNAVAILABLE,OOPS", 1),
    ],
)
def test_the_sdk_then_works_and_says_nothing(correct, caplog, collectors, protocol, variable, value, messages):
    correct(**{f"{OTLP}ENDPOINT": collectors[protocol].endpoint, f"{OTLP}PROTOCOL": protocol, variable: value})
    assert span_arrives(collectors[protocol])
    assert [record.name for record in caplog.records] == ["otel_llm_inference"] * messages
    assert SECRET not in caplog.text


@pytest.mark.parametrize("ratio", ["1.5", "-1", "nan", "half"])
def test_a_bad_ratio_samples_everything_and_doctor_names_it(correct, caplog, ratio):
    assert not correct(OTEL_TRACES_SAMPLER="traceidratio", OTEL_TRACES_SAMPLER_ARG=ratio)
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("app")
    assert all(tracer.start_span("mine").is_recording() for _ in range(50))
    variables.correct_all()
    assert "a number from 0 to 1" in caplog.messages[-1]


@pytest.mark.parametrize(
    "variable",
    [
        "OTEL_SDK_DISABLED",
        "OTEL_TRACES_SAMPLER",
        "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS",
        "OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED",
    ],
)
def test_a_value_that_the_sdk_copes_with_is_left_to_it(correct, collectors, variable):
    assert not correct(**{f"{OTLP}ENDPOINT": collectors["http/protobuf"].endpoint, variable: "nonsense"})
    assert os.environ[variable] == "nonsense"
    assert span_arrives(collectors["http/protobuf"])


def test_good_headers_stay_and_a_signal_never_gets_the_general_ones_for_its_bad_one(correct):
    correct(**{f"{OTLP}HEADERS": "a=1,b: 2,c=3", f"{OTLP}TRACES_HEADERS": "b: 2"})
    assert parse_env_headers(os.environ[f"{OTLP}HEADERS"]) == {"a": "1", "c": "3"}
    assert "a" not in OTLPSpanExporter()._client._headers


@pytest.mark.parametrize(
    "url", [f"me:{SECRET}@127.0.0.1:1", f"http://me:{SECRET}/x@127.0.0.1:1", f"http://[::1?key={SECRET}", "http://"]
)
def test_what_is_no_url_turns_its_signal_off_and_is_not_replaced_by_the_default(correct, url):
    [message] = correct(**{f"{OTLP}TRACES_ENDPOINT": url, "OTEL_TRACES_EXPORTER": "otlp,console"})
    assert "no traces are sent by OTLP" in message
    assert SECRET not in message
    assert (os.environ["OTEL_TRACES_EXPORTER"], os.environ.get("OTEL_METRICS_EXPORTER")) == ("console", None)


def test_grpc_goes_without_the_credentials_of_a_url(correct, collectors):
    url = collectors["grpc"].endpoint.replace("//", f"//me:{SECRET}@")
    [message] = correct(**{f"{OTLP}ENDPOINT": url, f"{OTLP}PROTOCOL": "grpc"})
    assert SECRET not in message
    assert span_arrives(collectors["grpc"])


def test_the_endpoint_that_an_engine_has_set_for_itself_is_left_alone(correct):
    assert not correct(**{f"{OTLP}TRACES_ENDPOINT": "grpc://127.0.0.1:1", "_OTEL_LLM_INFERENCE_TRACES_ENDPOINT": ""})


def test_a_key_in_place_of_its_file_is_not_quoted_and_stays_set(correct, caplog):
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----"
    correct(**{f"{OTLP}CLIENT_KEY": key})
    variables.correct_all()
    [message] = caplog.messages
    assert SECRET not in message + redacted(f"Could not find the TLS key file, invalid path: {key}")
    assert os.environ[f"{OTLP}CLIENT_KEY"] == key


def test_a_librarys_message_loses_the_secrets_and_keeps_the_host(correct):
    correct(**{f"{OTLP}ENDPOINT": "http://me:s3cr3t%21@127.0.0.1:1", f"{OTLP}HEADERS": f"key=Token%20{SECRET}"})
    said = f"to me:s3cr3t!@127.0.0.1:1 with url: /v1?key=abc (401, {SECRET} has expired)"
    assert redacted(said) == "to me:***@127.0.0.1:1 with url: /v1?*** (401, *** has expired)"
