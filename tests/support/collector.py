"""A loopback OTLP receiver, on HTTP and gRPC, that shares no code with the product.

Its `fault` is `down` (connections are refused), `unavailable` (503), `refusing` (400) or `silent`, until `recover()`.
Each answer takes `delay` seconds.
"""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.telemetry import Telemetry


class Collector:
    def __init__(self, protocol="http/protobuf", fault=None, port=0):
        self.telemetry = Telemetry()
        self.protocol = protocol
        self.fault = fault
        self.delay = self.requests = 0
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

    def _accepts(self):
        fault = self.fault
        self.requests += 1
        self._over.wait(self.delay)
        if fault == "silent":
            self._over.wait()
        return fault is None

    def _serve_http(self, port):
        collector, telemetry = self, self.telemetry

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                accepts = collector._accepts()
                if accepts and self.path == "/v1/traces":
                    telemetry.add_spans(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
                elif accepts and self.path == "/v1/metrics":
                    telemetry.add_metrics(metrics_service_pb2.ExportMetricsServiceRequest.FromString(body))
                if not collector._over.is_set():
                    self.send_response(200 if accepts else 400 if collector.fault == "refusing" else 503)
                    self.send_header("Content-Length", "0")
                    self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self, port):
        collector = self

        class Service:
            def __init__(self, add, reply):
                self._add, self._reply = add, reply

            def Export(self, request, context):
                if not collector._accepts():
                    is_refusing = collector.fault == "refusing"
                    context.abort(
                        grpc.StatusCode.INVALID_ARGUMENT if is_refusing else grpc.StatusCode.UNAVAILABLE, "no"
                    )
                self._add(request)
                return self._reply()

        server = grpc.server(ThreadPoolExecutor(64))
        traces = Service(self.telemetry.add_spans, trace_service_pb2.ExportTraceServiceResponse)
        metrics = Service(self.telemetry.add_metrics, metrics_service_pb2.ExportMetricsServiceResponse)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port
