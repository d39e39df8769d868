"""Corrects the values of standard `OTEL_*` variables that would do harm if the SDK read them.

With such a value the SDK raises, spins, fills the engine's log, sends nothing, or prints a credential. Each is
corrected in the environment, so child processes do not report it again. Any other bad value is left to the SDK, which
uses its default, and to `doctor`.
"""

import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from otel_llm_inference.log import logger, printable
from otel_llm_inference.otel_setup import destinations
from otel_llm_inference.redaction import HIDDEN, holds_secret, redacted, redacted_url

# A rule is given a variable and its value. It returns the value that the SDK should read, or None to unset it.
Rule = Callable[[str, str], str | None]
OTLP = "OTEL_EXPORTER_OTLP_"
_SIGNALS = "TRACES", "METRICS", "LOGS"
_SCOPES = (*(f"{signal}_" for signal in _SIGNALS), "")  # If a signal's own variable is bad, the general one is read.
_HTTP, _GRPC = "http/protobuf", "grpc"
_OTLP_EXPORTERS = {"otlp": None, "otlp_proto_http": _HTTP, "otlp_proto_grpc": _GRPC}
_MAX_INTEGER, _MAX_SECONDS = 2**31 - 1, 2_000_000  # Larger values overflow the SDK's queues, waits and sockets.
_SDK_QUEUE_SIZE, _SDK_BATCH_SIZE = 2048, 512


class BadValue(Exception):
    """A variable's fault, with the value that replaces it."""

    def __init__(self, message: str, instead: str | None = None) -> None:
        self.message, self.instead = message, instead


def correct(rules: Mapping[str, Rule] | None = None) -> None:
    for variable, rule in (rules or RULES).items():
        given = os.environ.get(variable)
        if given is None or (not given.strip() and variable.endswith("_LIMIT")):  # To the SDK that means no limit.
            continue
        try:
            value = rule(variable, given.strip()) if given.strip() else None
        except BadValue as bad:
            logger.warning("%s", printable(bad.message))
            value = bad.instead
        if value is None:
            del os.environ[variable]
        else:
            os.environ[variable] = value
    for processor in "BSP", "BLRP":  # The SDK raises if a batch, even its default one, is larger than the queue.
        batch, queue = f"OTEL_{processor}_MAX_EXPORT_BATCH_SIZE", f"OTEL_{processor}_MAX_QUEUE_SIZE"
        if int(os.environ.get(batch, _SDK_BATCH_SIZE)) > (room := int(os.environ.get(queue, _SDK_QUEUE_SIZE))):
            if batch in os.environ:
                logger.warning("%s=%s is above %s, which is %d. Using %d.", batch, os.environ[batch], queue, room, room)
            os.environ[batch] = str(room)


def invalid(variable: str, text: str, allowed: str, verdict: str = "valid") -> BadValue:
    shown = HIDDEN if holds_secret(variable) else repr(redacted(text)[:100])
    return BadValue(f"{variable}={shown} is not {verdict}. Allowed: {allowed}. Using the default.")


def for_each_signal(option: str, rule: Rule) -> dict[str, Rule]:
    return {f"{OTLP}{scope}{option}": rule for scope in _SCOPES}


def one_of(*choices: str) -> Rule:
    def rule(variable: str, text: str) -> str:
        if text.lower() not in choices:
            raise invalid(variable, text, ", ".join(choices), "supported")
        return text.lower()

    return rule


def number(allowed: str, is_allowed: Callable[[float], bool], written: Callable[[float], object] = float) -> Rule:
    def rule(variable: str, text: str) -> str:
        try:
            value = float(text)
        except ValueError:
            value = math.nan  # It fails every comparison.
        if not is_allowed(value):
            raise invalid(variable, text, allowed)
        return str(written(value))

    return rule


def _whole_number(lowest: int) -> Rule:
    return number(f"a whole number from {lowest}", lambda value: value >= lowest and value.is_integer(), _integer)


def _integer(value: float) -> int:
    return math.ceil(min(value, _MAX_INTEGER))


def installed(group: str, *built_in: str, if_none_left: str | None = None) -> Rule:
    """A rule for the name of an entry point. A variable that has built-in names takes a list of names."""

    def rule(variable: str, text: str) -> str | None:
        names = [name for name in map(str.strip, text.split(",")) if name] if built_in else [text]
        # The search for entry points is slow, and every process of a launch comes here with our defaults.
        known = set(built_in) if set(names) <= set(built_in) else {*entry_points(group=group).names, *built_in}
        names = [name.lower() if name not in known and name.lower() in known else name for name in names]
        good = [name for name in names if name in known]
        kept = ",".join(name for name in good if name != "none") or ("none" if good else None)
        if unknown := ",".join(name for name in names if name not in known):
            kept, shown = kept or if_none_left, HIDDEN if holds_secret(variable) else repr(redacted(unknown)[:100])
            raise BadValue(
                f"{variable} names {shown}, which is not installed. "
                f"Allowed: {', '.join(sorted(known)) or 'no value'}. Using {kept or 'the default'}.",
                kept,
            )
        return kept

    return rule


def _good_items(variable: str, text: str, is_good: Callable[[str], bool], advice: str) -> str:
    """The SDK would quote a bad item, which may be a credential."""
    items = [item for item in text.split(",") if item.strip()]
    good = [item for item in items if is_good(item)]
    # If a signal's own headers were unset, its endpoint would get the general ones.
    kept = ",".join(good) or ("," if variable.endswith("HEADERS") else "")
    if bad := ", ".join(str(at) for at, item in enumerate(items, 1) if item not in good):
        message = f"{variable} has an item that is not a valid NAME=VALUE, and is left out: number {bad}. {advice}"
        raise BadValue(message, kept)
    return kept


def _is_utf8(text: str) -> bool:
    """Python gives any other byte as a surrogate, for which the exporter prints a traceback at every export."""
    return not re.search("[\ud800-\udfff]", text)


def _service_name(variable: str, text: str) -> str:
    if not _is_utf8(text):
        raise invalid(variable, text, "text in UTF-8")
    return text


def _resource_attributes(variable: str, text: str) -> str:
    def is_good(item: str) -> bool:
        return bool(re.match(r"\s*[^=\s][^=]*=", item)) and _is_utf8(item)

    return _good_items(variable, text, is_good, "Use UTF-8, and write a comma in a value as %2C.")


def _configuration_file(variable: str, text: str) -> str:
    if not os.path.isfile(text) or find_spec("opentelemetry.configuration") is None:
        raise invalid(variable, text, "a file, if opentelemetry-configuration is installed", "usable")
    return text


def _exporters(signal: str) -> list[str]:
    return os.environ.get(f"OTEL_{signal}_EXPORTER", "none" if signal == "LOGS" else "otlp").split(",")


def _readers(variable: str) -> list[tuple[str, str]]:
    """The signal and the protocol of each OTLP exporter that reads the variable."""
    option, general = variable.removeprefix(OTLP), os.environ.get(f"{OTLP}PROTOCOL") or _HTTP
    signals = [signal for signal in _SIGNALS if option.startswith(signal)]
    return [
        (signal, _OTLP_EXPORTERS[name] or os.environ.get(f"{OTLP}{signal}_PROTOCOL") or general)
        for signal in signals or [each for each in _SIGNALS if not os.environ.get(f"{OTLP}{each}_{option}")]
        for name in _exporters(signal)
        if name in _OTLP_EXPORTERS
    ]


def _is_read_over(protocol: str, variable: str) -> bool:
    return any(protocol == used for _, used in _readers(variable))


def _endpoint(variable: str, text: str) -> str:
    """The transports quote an endpoint that they cannot parse, with its password."""
    if destinations.is_the_engines(variable) or not (signals := dict(_readers(variable))):
        return text
    is_http, shown = _is_read_over(_HTTP, variable), f"{variable}={redacted_url(text)[:200]!r}"
    if not _is_address(text, is_http):
        for signal in signals:  # If the variable were unset, the default endpoint would get the data and the headers.
            others = [name for name in _exporters(signal) if name not in _OTLP_EXPORTERS]
            os.environ[f"OTEL_{signal}_EXPORTER"] = ",".join(others) or "none"
        raise BadValue(
            f"{shown} is not a URL, so no {' or '.join(signals).lower()} are sent by OTLP. Write it as "
            "http://HOST:PORT or https://HOST:PORT, with any password percent-encoded.",
            text,
        )
    if not is_http and (bare := re.sub(r"^(\w+://)?[^/]*@", r"\1", text)) != text and not text.startswith("unix"):
        # gRPC would look the credentials up as part of the host's name.
        raise BadValue(f"{shown} has credentials, which gRPC does not take. Give them in {OTLP}HEADERS.", bare)
    return text


def _is_address(text: str, is_http: bool) -> bool:
    try:
        url = urlsplit(text)
        if url.scheme not in ("http", "https"):
            return not is_http  # gRPC also takes HOST:PORT, and schemes of its own.
        return bool(url.hostname) and url.port != 0 and text.isprintable() and " " not in str(url.hostname)
    except ValueError:
        return False


def _headers(variable: str, text: str) -> str:
    # The transports refuse more than the SDK's parser does, and they quote it too.
    is_grpc = _is_read_over(_GRPC, variable)
    names, values = (r"[a-z0-9_.-]+", r"[ -~]*") if is_grpc else (r"[!-9;-~]+", r"[\t -~\xa0-\xff]*")

    def is_good(item: str) -> bool:
        parsed = parse_env_headers(item, liberal=True).items()
        return any(re.fullmatch(names, name) and re.fullmatch(values, value) for name, value in parsed)

    parsers_log = logging.getLogger(parse_env_headers.__module__)
    was_disabled, parsers_log.disabled = parsers_log.disabled, True
    try:
        advice = "Write a header like Authorization=Bearer%20TOKEN, with commas between headers."
        return _good_items(variable, text, is_good, advice)
    finally:
        parsers_log.disabled = was_disabled


def _compression(variable: str, text: str) -> str | None:
    """The gRPC exporter raises on anything but gzip, even on `none`."""
    if not _is_read_over(_GRPC, variable):
        return one_of("none", "gzip", "deflate")(variable, text)
    return None if one_of("none", "gzip")(variable, text) == "none" else "gzip"


def _status_codes(variable: str, text: str) -> str:
    from grpc import StatusCode  # type: ignore[import-untyped]

    if not {code.strip().upper() for code in text.split(",")} <= {"", *StatusCode.__members__}:
        raise invalid(variable, text, "names of gRPC status codes, with commas between them")
    return text


_MILLISECONDS = number("a number of milliseconds above 0", lambda value: value > 0, _integer)
_SECONDS = number("a number of seconds above 0", lambda value: value > 0, lambda value: min(value, _MAX_SECONDS))
_LIMITED = (
    "ATTRIBUTE_COUNT ATTRIBUTE_VALUE_LENGTH SPAN_ATTRIBUTE_COUNT SPAN_ATTRIBUTE_VALUE_LENGTH SPAN_EVENT_COUNT "
    "SPAN_LINK_COUNT EVENT_ATTRIBUTE_COUNT LINK_ATTRIBUTE_COUNT LOGRECORD_ATTRIBUTE_COUNT "
    "LOGRECORD_ATTRIBUTE_VALUE_LENGTH"
)
RULES: dict[str, Rule] = {
    # The SDK raises on a bad value of these, and then sets nothing up.
    "OTEL_CONFIG_FILE": _configuration_file,
    "OTEL_METRICS_EXEMPLAR_FILTER": one_of("trace_based", "always_on", "always_off"),
    "OTEL_PYTHON_ID_GENERATOR": installed("opentelemetry_id_generator"),
    "OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES": _status_codes,
    **{f"OTEL_{limited}_LIMIT": _whole_number(0) for limited in _LIMITED.split()},
    **{f"OTEL_{of}_MAX_{name}_SIZE": _whole_number(1) for of in ("BSP", "BLRP") for name in ("QUEUE", "EXPORT_BATCH")},
    **{f"OTEL_{of}_EXPORT_TIMEOUT": _MILLISECONDS for of in ("BSP", "BLRP", "METRIC")},
    **{
        f"OTEL_PYTHON_{kind}_PROVIDER": installed(f"opentelemetry_{kind.lower()}_provider")
        for kind in ("TRACER", "METER", "LOGGER")
    },
    **{
        f"OTEL_PYTHON_EXPORTER_OTLP_{transport}_{scope}CREDENTIAL_PROVIDER": installed(
            "opentelemetry_otlp_credential_provider"
        )
        for transport in ("HTTP", "GRPC")
        for scope in _SCOPES
    },
    # A misspelt exporter must not send its signal to the default endpoint.
    **{
        f"OTEL_{signal}_EXPORTER": installed(
            f"opentelemetry_{signal.lower()}_exporter", "otlp", "none", if_none_left="none"
        )
        for signal in _SIGNALS
    },
    **for_each_signal("PROTOCOL", one_of(_HTTP, _GRPC)),  # The rules below need good exporters and protocols.
    **for_each_signal("COMPRESSION", _compression),
    # The export thread spins or dies, or every export fails or fills the log.
    **{
        f"OTEL_{name}": _MILLISECONDS
        for name in ("BSP_SCHEDULE_DELAY", "BLRP_SCHEDULE_DELAY", "METRIC_EXPORT_INTERVAL")
    },
    **for_each_signal("TIMEOUT", _SECONDS),
    **for_each_signal("INSECURE", one_of("false", "true")),
    "OTEL_SERVICE_NAME": _service_name,
    # The exporters warn of these in their log, where it would be reported as a failed export.
    f"{OTLP}METRICS_TEMPORALITY_PREFERENCE": one_of("cumulative", "delta", "lowmemory"),
    f"{OTLP}METRICS_DEFAULT_HISTOGRAM_AGGREGATION": one_of(
        "explicit_bucket_histogram", "base2_exponential_bucket_histogram"
    ),
    # The SDK prints a bad value of these, which may hold a credential.
    "OTEL_RESOURCE_ATTRIBUTES": _resource_attributes,
    **for_each_signal("ENDPOINT", _endpoint),
    **for_each_signal("HEADERS", _headers),
}
