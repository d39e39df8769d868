"""Checks the standard variables whose bad values do no harm in an engine, where they are left to the SDK."""

import os
import ssl

from otel_llm_inference.otel_setup import standard_variables
from otel_llm_inference.otel_setup.standard_variables import (
    BadValue,
    Rule,
    for_each_signal,
    installed,
    number,
    one_of,
)


def _sampler_argument(variable: str, text: str) -> str | None:
    if not os.environ.get("OTEL_TRACES_SAMPLER", "").endswith("traceidratio"):
        return text
    return number("a number from 0 to 1", lambda ratio: 0 <= ratio <= 1)(variable, text)


def _tls_file(variable: str, text: str) -> str:
    """A bad one stays set: without it, the connection would be checked less strictly than was asked."""
    try:
        if variable.endswith("KEY"):
            open(text, "rb").close()
        elif not os.path.isdir(text):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(text)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise BadValue(f"{variable} must name a PEM file, and exports may fail until it does: {cause}.", text) from None
    return text


_RULES: dict[str, Rule] = {
    "OTEL_SDK_DISABLED": one_of("false", "true"),
    "OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED": one_of("false", "true"),
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": installed("opentelemetry_resource_detector", "*"),
    "OTEL_PROPAGATORS": installed("opentelemetry_propagator", "none"),  # This stops the launcher before it loads us.
    "OTEL_PYTHON_CONTEXT": installed("opentelemetry_context"),
    "OTEL_TRACES_SAMPLER": installed("opentelemetry_traces_sampler"),
    "OTEL_TRACES_SAMPLER_ARG": _sampler_argument,
    **{
        f"OTEL_PYTHON_{kind}_CONFIGURATOR": installed(f"_opentelemetry_{kind.lower()}_configurator")
        for kind in ("TRACER", "METER", "LOGGER")
    },
    **for_each_signal("CERTIFICATE", _tls_file),
    **for_each_signal("CLIENT_CERTIFICATE", _tls_file),
    **for_each_signal("CLIENT_KEY", _tls_file),
}
NAMES = tuple(standard_variables.RULES | _RULES)


def correct_all() -> None:
    """Log a warning for each bad standard variable, and put in its place what an engine would use."""
    standard_variables.correct()
    standard_variables.correct(_RULES)
