"""A loopback OTLP receiver, on HTTP and gRPC, that shares no code with the product."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from harness.telemetry import Telemetry


class Collector:
    def __init__(self, protocol="http/protobuf"):
        self.telemetry = Telemetry()
        self.protocol = protocol
        self.endpoint = f"http://127.0.0.1:{self._serve_grpc() if protocol == 'grpc' else self._serve_http()}"

    def _serve_http(self):
        telemetry = self.telemetry

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    telemetry.add_spans(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
                elif self.path == "/v1/metrics":
                    telemetry.add_metrics(metrics_service_pb2.ExportMetricsServiceRequest.FromString(body))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self):
        class Service:
            def __init__(self, add, reply):
                self.Export = lambda request, _: add(request) or reply()

        server = grpc.server(ThreadPoolExecutor(2))
        traces = Service(self.telemetry.add_spans, trace_service_pb2.ExportTraceServiceResponse)
        metrics = Service(self.telemetry.add_metrics, metrics_service_pb2.ExportMetricsServiceResponse)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.stop = lambda: server.stop(0).wait()
        return port
