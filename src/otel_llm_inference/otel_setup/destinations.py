"""Where spans go when an engine has tracing of its own, with its own collector."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

_ENDPOINT = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
_REMEMBERED = "_OTEL_LLM_INFERENCE_TRACES_ENDPOINT"
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_GRPC_PORT, _HTTP_PORT = 4317, 4318

# Set if the global tracer provider is our distro's. It takes the endpoint and a tracer of the engine's provider.
relay: Callable[[str, Any], None] | None = None


def remember_ours() -> None:
    """Call this before an engine puts its endpoint in the standard variable, which later processes inherit."""
    os.environ.setdefault(_REMEMBERED, os.environ.get(_ENDPOINT, ""))


def is_the_engines(variable: str) -> bool:
    """Whether an engine has put its own endpoint there."""
    return variable == _ENDPOINT and os.environ.get(_REMEMBERED) not in (None, os.environ.get(_ENDPOINT))


@contextmanager
def ours_in_force() -> Iterator[None]:
    """For exporters that are made in this block, the variable is as the user set it."""
    engines = os.environ.get(_ENDPOINT)
    _set_endpoint(os.environ.get(_REMEMBERED, engines))
    try:
        yield
    finally:
        _set_endpoint(engines)


def _set_endpoint(endpoint: str | None) -> None:
    if endpoint:
        os.environ[_ENDPOINT] = endpoint
    else:
        os.environ.pop(_ENDPOINT, None)


def our_endpoint() -> str:
    chosen = os.environ.get(_REMEMBERED, os.environ.get(_ENDPOINT))
    return chosen or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or f"localhost:{_HTTP_PORT}"


def are_one_collector(first: str, second: str) -> bool:
    """The two standard OTLP ports of a host are taken to be one collector's."""
    return _collector(first) == _collector(second)


def _collector(endpoint: str) -> tuple[str | None, int | None, str]:
    url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    host = _LOOPBACK[0] if url.hostname in _LOOPBACK else url.hostname
    port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    return host, _HTTP_PORT if port == _GRPC_PORT else port, url.path.rstrip("/").removesuffix("/v1/traces")
