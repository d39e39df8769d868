"""Runs `doctor` with no endpoint set, against receivers on the standard ports. It needs an empty network namespace."""

import fcntl
import json
import os
import socket
import struct
from unittest import mock

from click.testing import CliRunner

from otel_llm_inference.cli import main
from support.collector import Collector

GET_FLAGS, SET_FLAGS, UP, REQUEST = 0x8913, 0x8914, 1, "16sH22x"


def bring_loopback_up():
    with socket.socket() as handle:
        _, flags = struct.unpack(REQUEST, fcntl.ioctl(handle, GET_FLAGS, struct.pack(REQUEST, b"lo", 0)))
        if flags & UP:
            raise SystemExit("Loopback is up already, so this is not a new network namespace.")
        fcntl.ioctl(handle, SET_FLAGS, struct.pack(REQUEST, b"lo", flags | UP))


def doctor(collector=None, **variables):
    with mock.patch.dict(os.environ, variables):
        result = CliRunner().invoke(main, ["doctor"], catch_exceptions=False)
    spans = collector.telemetry.spans("otel-llm-inference doctor") if collector else []
    return result.exit_code, " ".join(result.stdout.split()), [span.trace_id for span in spans]


bring_loopback_up()
results = {"down": doctor(OTEL_EXPORTER_OTLP_TIMEOUT="0.5")}
results["http/protobuf"] = doctor(Collector(port=4318))
over_grpc = Collector("grpc", port=4317)
results["grpc"] = doctor(over_grpc, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
over_grpc.stop()
print(json.dumps(results))
