"""A connection to the OTLP endpoint, which sends an encoded request once and reads the answer.

The SDK's exporter still reads the `OTEL_*` variables. It is given an empty batch, and the call that it would have made
is kept, unsent, as the pattern for ours.
"""

import gzip
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib.metadata import entry_points
from types import SimpleNamespace
from typing import Any

import requests
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics.export import MetricsData
from requests.structures import CaseInsensitiveDict

from otel_llm_inference.otel_setup.sdk_setup import SdkChanged
from otel_llm_inference.redaction import redacted, redacted_url
from otel_llm_inference.reporter.otel import answers
from otel_llm_inference.reporter.otel.answers import Failure, Signal

EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}  # the SDK's entry points, by protocol
_NO_COLLECTOR = (
    "Start a collector on this host, or set OTEL_EXPORTER_OTLP_ENDPOINT to one elsewhere. "
    "`otel-llm-inference run` needs none."
)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda body: gzip.compress(body, mtime=0),  # with no time in it, a resend is the same to the byte
    "deflate": zlib.compress,
}
# By default a channel waits up to two minutes before it tries again to connect to a collector that was down.
_GRPC_OPTIONS = (("grpc.max_reconnect_backoff_ms", 1000), ("grpc.dns_min_time_between_resolutions_ms", 5000))
_UNCHECKED = "a collector's rejections go unseen, and a batch that fails is not sent again"


def otlp_setting(signal: Signal, name: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", "").strip()
    return own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def connect(signal: Signal, protocol: str, timeout: float | None = None) -> "Connection":
    """Nothing is sent yet. Raises `SdkChanged` if the installed SDK's exporter cannot serve as the pattern."""
    return (_Grpc if protocol == "grpc" else _Http)(signal, timeout)


def name_of(destination: object) -> str:
    """What a warning calls a connection, or any other exporter."""
    return destination.name if isinstance(destination, Connection) else type(destination).__name__


class Connection(ABC):
    """A way to send encoded OTLP to a collector, and to get its answer."""

    _exporter: Any

    def __init__(self, signal: Signal, protocol: str, default_port: int) -> None:
        self._signal = signal
        self._make_exporter = entry_points(group=f"opentelemetry_{signal}_exporter")[EXPORTERS[protocol]].load()
        self._endpoint = otlp_setting(signal, "ENDPOINT")
        default = f"http://localhost:{default_port} ({protocol}, the default)"
        self.name = f"{redacted(redacted_url(self._endpoint))} ({protocol})" if self._endpoint else default

    def send(self, request: bytes) -> Failure | None:
        failure = self._send(request)
        if failure and not self._endpoint and failure.fix.startswith(answers.START_THE_COLLECTOR):
            return failure._replace(fix=_NO_COLLECTOR)
        return failure

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _export_nothing(self) -> None:
        self._exporter.export([] if self._signal == "traces" else MetricsData([]))

    @abstractmethod
    def _send(self, request: bytes) -> Failure | None: ...


class _CallRecorder(requests.Session):
    """A session that sends nothing, and keeps the request that it is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.headers.clear()  # the defaults would replace those of a credential provider's session
        self.call: dict[str, Any] | None = None

    def request(self, method: Any, url: Any, *_: Any, **options: Any) -> requests.Response:
        self.call = options | {"method": method, "url": url}
        accepted = requests.Response()
        accepted.status_code = 200
        return accepted


class _Http(Connection):
    """A connection over HTTP."""

    def __init__(self, signal: Signal, timeout: float | None) -> None:
        super().__init__(signal, "http/protobuf", 4318)
        recorder = _CallRecorder()
        self._exporter = self._make_exporter(timeout=timeout, session=recorder)
        self._export_nothing()
        if recorder.call is None:
            raise SdkChanged("the HTTP exporter's use of its `session`", _UNCHECKED)
        self._session = _session(signal)
        self._session.verify, self._session.cert = recorder.verify, recorder.cert or self._session.cert
        headers = CaseInsensitiveDict(recorder.headers)  # an older SDK, such as the Operator's, puts them there
        headers.update(recorder.call.get("headers") or {})
        self._compress = _COMPRESSORS.get(str(headers.get("Content-Encoding")), bytes)
        # To follow a redirect would hand the headers, and the data, to whatever host it names.
        self._call = recorder.call | {"headers": headers, "allow_redirects": False}

    def shutdown(self) -> None:
        super().shutdown()
        self._session.close()

    def _send(self, request: bytes) -> Failure | None:
        call: dict[str, Any] = self._call | {"data": self._compress(request)}
        try:
            try:
                answer = self._session.request(**call)
            except requests.ConnectionError as error:  # a server may close an idle connection just as we use it
                if isinstance(error, requests.Timeout):
                    raise
                answer = self._session.request(**call)
        except Exception as error:
            return answers.of_http_error(error)
        return answers.of_http(answer, self._signal)


def _session(signal: Signal) -> requests.Session:
    """The exporter calls no credential provider when it is given a session."""
    prefix = "OTEL_PYTHON_EXPORTER_OTLP_HTTP"
    variables = f"{prefix}_CREDENTIAL_PROVIDER", f"{prefix}_{signal.upper()}_CREDENTIAL_PROVIDER"
    if not (name := next(filter(None, map(os.environ.get, variables)), None)):
        return requests.Session()
    for provider in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
        if isinstance(session := provider.load()(), requests.Session):
            return session
    raise ValueError(f"the credential provider {name!r} is not installed, or gives no requests.Session")


class _Grpc(Connection):
    """A connection over gRPC."""

    def __init__(self, signal: Signal, timeout: float | None) -> None:
        super().__init__(signal, "grpc", 4317)
        self._exporter = self._make_exporter(timeout=timeout, channel_options=_GRPC_OPTIONS)
        # The exporter has no public way to its channel, or to the collector's answer.
        self._stub: Any = getattr(self._exporter, "_client", None)
        self._call: dict[str, Any] = {}
        if hasattr(self._stub, "Export"):
            self._exporter._client = SimpleNamespace(Export=lambda *_, **options: self._call.update(options))
            self._export_nothing()
        if "metadata" not in self._call:
            self._exporter.shutdown()
            raise SdkChanged("the gRPC exporter's `_client`", _UNCHECKED)

    def _send(self, request: bytes) -> Failure | None:
        from grpc import RpcError  # type: ignore[import-untyped]  # it is slow to import, and HTTP needs none of it

        message = ExportTraceServiceRequest if self._signal == "traces" else ExportMetricsServiceRequest
        try:
            response = self._stub.Export(**self._call | {"request": message.FromString(request)})
        except RpcError as error:
            return answers.of_grpc_error(error, self._signal)
        return answers.of_response(response, self._signal)
