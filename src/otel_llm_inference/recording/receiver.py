"""An OTLP/HTTP receiver on a loopback port that the system chooses."""

import socketserver
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Self

from google.protobuf.json_format import Error as JsonError
from google.protobuf.message import DecodeError

from otel_llm_inference.recording import otlp_json
from otel_llm_inference.recording.environment import LOOPBACK
from otel_llm_inference.recording.otlp_json import Export

MAX_BODY_BYTES = 64 << 20
_PROTOBUF = "application/x-protobuf"
_SIGNAL_AT = {f"/v1/{signal}": signal for signal in otlp_json.SIGNALS}
_GZIP_OR_ZLIB_HEADER = 32 + zlib.MAX_WBITS


class _Refusal(Exception):
    """The error for an export that the receiver does not take."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        self.status = status
        self.reason = reason


_TOO_LARGE = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"over {MAX_BODY_BYTES >> 20} MiB"
_DAMAGED = HTTPStatus.BAD_REQUEST, "damaged"


class Receiver(socketserver.ThreadingTCPServer):
    """Calls `consume(signal, export)` for one export at a time, and never after its `with` block."""

    daemon_threads = True
    request_queue_size = 128  # every process of an engine may connect at once

    def __init__(self, consume: Callable[[str, Export], None]) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.endpoint = f"http://{LOOPBACK}:{self.server_address[1]}"
        self.refused: Counter[str] = Counter()
        self._consume = consume
        self._lock = threading.Lock()
        self._is_open = True

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        with self._lock:
            self._is_open = False

    def deliver(self, signal: str, export: Export) -> None:
        with self._lock:
            if self._is_open and export:
                self._consume(signal, export)

    def count_refusal(self, reason: str) -> None:
        with self._lock:
            if self._is_open:
                self.refused[reason] += 1

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # engines kill their own processes mid-request
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    """The handler of one OTLP/HTTP connection."""

    protocol_version = "HTTP/1.1"
    server: Receiver

    def do_POST(self) -> None:
        try:
            self.server.deliver(*self._read_export())
        except _Refusal as refusal:
            self.server.count_refusal(refusal.reason)
            self.send_error(refusal.status, refusal.reason)
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _PROTOBUF)
        self.send_header("Content-Length", "0")  # an empty message is OTLP's full success
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is the command's."""

    def _read_export(self) -> tuple[str, Export]:
        body = self._read_body()
        signal = _SIGNAL_AT.get(self.path)
        if signal is None:
            raise _Refusal(HTTPStatus.NOT_FOUND, "not sent to an OTLP path")
        if self.headers.get_content_type() != _PROTOBUF:
            raise _Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "not protobuf")
        try:
            return signal, otlp_json.from_protobuf(signal, _decompress(body, self.headers["Content-Encoding"]))
        except (DecodeError, JsonError, zlib.error) as error:
            raise _Refusal(*_DAMAGED) from error

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "").strip()
        if not length.isdecimal():
            raise _Refusal(HTTPStatus.LENGTH_REQUIRED, "without a Content-Length")
        if int(length) > MAX_BODY_BYTES:
            raise _Refusal(*_TOO_LARGE)
        body = self.rfile.read(int(length))
        if len(body) < int(length):
            raise _Refusal(*_DAMAGED)
        return body


def _decompress(body: bytes, encoding: str | None) -> bytes:
    encoding = (encoding or "identity").strip().lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise _Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "compressed with neither gzip nor deflate")
    stream = zlib.decompressobj(_GZIP_OR_ZLIB_HEADER)
    plain = stream.decompress(body, MAX_BODY_BYTES + 1)
    if len(plain) > MAX_BODY_BYTES:
        raise _Refusal(*_TOO_LARGE)
    if not stream.eof:
        raise _Refusal(*_DAMAGED)
    return plain
