"""A loopback OTLP receiver, on HTTP and gRPC, that shares no code with the product.

Until `recover()`, its `fault` is one of these:

- `down`: connections are refused;
- `unavailable` (503), `refusing` (400), or `throttling`, which asks for a wait of `retry_after`;
- `rejecting`: it takes nothing, and says so in `partial_success`;
- `silent`: it never answers; `late`: it keeps the data, and then never answers;
- a `Page`, which is the whole answer over HTTP.

Each answer takes `delay` seconds, and a request over `max_bytes` is too large. `received` has every request.
"""

import gzip
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from google.rpc import code_pb2, error_details_pb2, status_pb2
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.telemetry import Telemetry

_MESSAGES = {
    "traces": (trace_service_pb2.ExportTraceServiceRequest, trace_service_pb2.ExportTraceServiceResponse),
    "metrics": (metrics_service_pb2.ExportMetricsServiceRequest, metrics_service_pb2.ExportMetricsServiceResponse),
}
_STATUSES = {"refusing": 400, "too_large": 413, "throttling": 429}
_CODES = {
    "refusing": grpc.StatusCode.INVALID_ARGUMENT,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "throttling": grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class Page(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


class Received(NamedTuple):
    signal: str
    headers: dict
    body: bytes


def _rejection(signal, request, reason):
    if signal == "traces":
        counted = {"rejected_spans": sum(len(it.spans) for each in request.resource_spans for it in each.scope_spans)}
    else:
        metrics = [metric for each in request.resource_metrics for it in each.scope_metrics for metric in it.metrics]
        points = sum(len(getattr(metric, metric.WhichOneof("data")).data_points) for metric in metrics)
        counted = {"rejected_data_points": points}
    return _MESSAGES[signal][1](partial_success={**counted, "error_message": reason})


class Collector:
    def __init__(self, protocol="http/protobuf", fault=None, port=0):
        self.telemetry = Telemetry()
        self.protocol = protocol
        self.fault = fault
        self.delay = self.requests = 0
        self.max_bytes, self.retry_after, self.reason = 1 << 40, 1, "over quota"
        self.received = []
        self._serve = self._serve_grpc if protocol == "grpc" else self._serve_http
        self._over = threading.Event()
        if fault == "down":
            self._reserved = socket.socket()  # bound but not listening, so that the port stays ours
            self._reserved.bind(("127.0.0.1", 0))
            self._port, self._stop = self._reserved.getsockname()[1], self._reserved.close
        else:
            self._port = self._serve(port)
        self.endpoint = f"http://127.0.0.1:{self._port}"

    def recover(self):
        fault, self.fault = self.fault, None
        if fault == "down":
            self._reserved.close()
            self._serve(self._port)

    def stop(self):
        self._over.set()
        self._stop()

    def _take(self, signal, headers, body):
        """Return the fault that this request meets, and the OTLP response if there is one."""
        fault = self.fault or ("too_large" if len(body) > self.max_bytes else None)
        self.requests += 1
        self.received.append(Received(signal, {name.lower(): value for name, value in headers}, body))
        self._over.wait(self.delay)
        if signal not in _MESSAGES:
            return fault, trace_service_pb2.ExportTraceServiceResponse()
        request = _MESSAGES[signal][0].FromString(body)
        if fault in (None, "late"):
            (self.telemetry.add_spans if signal == "traces" else self.telemetry.add_metrics)(request)
        if fault in ("silent", "late"):
            self._over.wait()
        if fault == "rejecting":
            return None, _rejection(signal, request, self.reason)
        return fault, _MESSAGES[signal][1]()

    def _serve_http(self, port):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                fault, response = collector._take(self.path.removeprefix("/v1/"), self.headers.items(), body)
                if fault is None:
                    page = Page(200, {"Content-Type": "application/x-protobuf"}, response.SerializeToString())
                elif isinstance(fault, Page):
                    page = fault
                else:
                    wait = {"Retry-After": collector.retry_after} if fault == "throttling" else {}
                    page = Page(_STATUSES.get(fault, 503), wait)
                if not collector._over.is_set():
                    self.send_response_only(page.status)
                    for name, value in {**page.headers, "Content-Length": len(page.body)}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(page.body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self, port):
        collector = self

        class Service:
            def __init__(self, signal):
                self._signal = signal

            def Export(self, request, context):
                fault, response = collector._take(
                    self._signal, context.invocation_metadata(), request.SerializeToString()
                )
                if fault == "throttling":  # as the OpenTelemetry Collector says it
                    status = status_pb2.Status(code=code_pb2.RESOURCE_EXHAUSTED, message="no")
                    status.details.add().Pack(
                        error_details_pb2.RetryInfo(retry_delay={"seconds": collector.retry_after})
                    )
                    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
                if fault:
                    context.abort(_CODES.get(fault, grpc.StatusCode.UNAVAILABLE), "no")
                return response

        server = grpc.server(ThreadPoolExecutor(64))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service("traces"), server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Service("metrics"), server)
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port
