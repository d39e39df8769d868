"""What the OTLP exporters' variables may hold, which depends on the protocol. No message quotes a credential."""

import logging
import os
import re
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from otel_llm_inference.otel_setup import destinations
from otel_llm_inference.otel_setup.standard_variables.rules import (
    SIGNALS,
    SWITCH,
    Fault,
    Rule,
    invalid,
    number,
    one_of,
    plugin,
)
from otel_llm_inference.redaction import redacted_url

_PREFIX = "OTEL_EXPORTER_OTLP_"
_HTTP, _GRPC = "http/protobuf", "grpc"
_PROTOCOL_OF = {"otlp_proto_http": _HTTP, "otlp_proto_grpc": _GRPC}
_MAX_SECONDS = 2_000_000  # a socket's timeout overflows soon after


def _exporters(signal: str) -> list[str]:
    return os.environ.get(f"OTEL_{signal}_EXPORTER", "none" if signal == "LOGS" else "otlp").split(",")


def _protocols(signal: str) -> set[str]:
    chosen = os.environ.get(f"{_PREFIX}{signal}_PROTOCOL") or os.environ.get(f"{_PREFIX}PROTOCOL") or _HTTP
    return {_PROTOCOL_OF.get(name, chosen) for name in _exporters(signal) if name in ("otlp", *_PROTOCOL_OF)}


def _readers(variable: str) -> dict[str, set[str]]:
    """The signals whose exporters go by the variable, with their protocols."""
    name = variable.removeprefix(_PREFIX)
    signals = [signal for signal in SIGNALS if name.startswith(signal)]
    signals = signals or [signal for signal in SIGNALS if not os.environ.get(f"{_PREFIX}{signal}_{name}")]
    return {signal: protocols for signal in signals if (protocols := _protocols(signal))}


def _is_read_over(protocol: str, variable: str) -> bool:
    return any(protocol in protocols for protocols in _readers(variable).values())


def _endpoint(variable: str, text: str) -> str:
    if destinations.is_the_engines(variable) or not (readers := _readers(variable)):
        return text
    is_http, shown = _is_read_over(_HTTP, variable), f"{variable}={redacted_url(text)[:200]!r}"
    if not _is_address(text, is_http):
        for signal in readers:  # the default endpoint is no stand-in: it would get the data and the headers
            others = [name for name in _exporters(signal) if name not in ("otlp", *_PROTOCOL_OF)]
            os.environ[f"OTEL_{signal}_EXPORTER"] = ",".join(others) or "none"
        raise Fault(
            f"{shown} is not a URL, so no {' or '.join(readers).lower()} are sent by OTLP. Write it as "
            "http://HOST:PORT or https://HOST:PORT, with any password percent-encoded.",
            text,
        )
    if not is_http and (bare := re.sub(r"^(\w+://)?[^/]*@", r"\1", text)) != text and not text.startswith("unix"):
        # gRPC would look them up as part of the host's name.
        raise Fault(f"{shown} has credentials, which gRPC does not take. Give them in {_PREFIX}HEADERS.", bare)
    return text


def _is_address(text: str, is_http: bool) -> bool:
    try:
        url = urlsplit(text)
        if url.scheme not in ("http", "https"):
            return not is_http  # gRPC also takes HOST:PORT, and schemes of its own
        return bool(url.hostname) and url.port != 0 and text.isprintable() and " " not in str(url.hostname)
    except ValueError:
        return False


def _headers(variable: str, text: str) -> str:
    items, is_grpc = [item for item in text.split(",") if item.strip()], _is_read_over(_GRPC, variable)
    good = [item for item in items if _is_header(item, is_grpc)]
    kept = ",".join(good) or ","  # were a signal's own unset, its endpoint would get the general headers
    if bad := [str(at) for at, item in enumerate(items, 1) if item not in good]:
        raise Fault(
            f"{variable} has an item that is not a valid NAME=VALUE, and is left out: number {', '.join(bad)}. "
            "Write a header like Authorization=Bearer%20TOKEN, with commas between headers.",
            kept,
        )
    return kept


def _is_header(item: str, is_grpc: bool) -> bool:
    parsers_log = logging.getLogger(parse_env_headers.__module__)
    was_disabled, parsers_log.disabled = parsers_log.disabled, True  # it quotes what it refuses
    try:
        parsed = parse_env_headers(item, liberal=True)
    finally:
        parsers_log.disabled = was_disabled
    # The transports refuse more, once it is decoded, and they quote it too.
    names, values = (r"[a-z0-9_.-]+", r"[ -~]*") if is_grpc else (r"[!-9;-~]+", r"[\t -~\xa0-\xff]*")
    return any(re.fullmatch(names, name) and re.fullmatch(values, value) for name, value in parsed.items())


def _compression(variable: str, text: str) -> str | None:
    if not _is_read_over(_GRPC, variable):
        return one_of("none", "gzip", "deflate")(variable, text)
    return None if one_of("none", "gzip")(variable, text) == "none" else "gzip"  # that exporter refuses `none`


def _timeout(variable: str, text: str) -> str:
    if not number(text) > 0:
        raise invalid(variable, text, "a number of seconds above 0")
    return text if number(text) <= _MAX_SECONDS else str(_MAX_SECONDS)


def _tls_file(variable: str, text: str) -> str:
    """A bad one is left set: without it, the connection would be checked less strictly than was asked."""
    import ssl

    try:
        if variable.endswith("KEY"):
            open(text, "rb").close()
        elif not os.path.isdir(text):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(text)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise Fault(f"{variable} must name a PEM file, and exports may fail until it does: {cause}.", text) from None
    return text


def _status_codes(variable: str, text: str) -> str:
    from grpc import StatusCode  # type: ignore[import-untyped]

    if not {code.strip().upper() for code in text.split(",")} <= {"", *StatusCode.__members__}:
        raise invalid(variable, text, "names of gRPC status codes, with commas between them")
    return text


_OPTIONS: dict[str, Rule] = {
    "PROTOCOL": one_of(_HTTP, _GRPC),  # the others depend on it
    "ENDPOINT": _endpoint,
    "HEADERS": _headers,
    "COMPRESSION": _compression,
    "TIMEOUT": _timeout,
    "INSECURE": SWITCH,
    **dict.fromkeys(("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"), _tls_file),
}
_SCOPES = (*(f"{signal}_" for signal in SIGNALS), "")  # a signal's own first: if it is bad, the general one is read
RULES: dict[str, Rule] = {
    **{f"{_PREFIX}{scope}{name}": rule for name, rule in _OPTIONS.items() for scope in _SCOPES},
    f"{_PREFIX}METRICS_TEMPORALITY_PREFERENCE": one_of("cumulative", "delta", "lowmemory"),
    f"{_PREFIX}METRICS_DEFAULT_HISTOGRAM_AGGREGATION": one_of(
        "explicit_bucket_histogram", "base2_exponential_bucket_histogram"
    ),
    "OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES": _status_codes,
    **{
        f"OTEL_PYTHON_EXPORTER_OTLP_{transport}_{scope}CREDENTIAL_PROVIDER": plugin(
            "opentelemetry_otlp_credential_provider"
        )
        for transport in ("HTTP", "GRPC")
        for scope in _SCOPES
    },
}
