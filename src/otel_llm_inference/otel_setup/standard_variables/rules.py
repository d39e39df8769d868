"""What each of the SDK's own variables may hold."""

import math
import os
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.util import find_spec

from otel_llm_inference.redaction import HIDDEN, holds_secret, redacted

# It is given a variable and its value, and returns that as the SDK wants it written, or None for unset.
Rule = Callable[[str, str], str | None]
SIGNALS = "TRACES", "METRICS", "LOGS"
_MOST = 2**31 - 1  # far larger ones overflow the SDK's queues and waits


class Fault(Exception):
    def __init__(self, message: str, instead: str | None = None) -> None:
        self.message, self.instead = message, instead


def _quoted(variable: str, text: str) -> str:
    return HIDDEN if holds_secret(variable) else repr(redacted(text)[:100])


def invalid(variable: str, text: str, allowed: str, verdict: str = "valid") -> Fault:
    return Fault(f"{variable}={_quoted(variable, text)} is not {verdict}. Allowed: {allowed}. Using the default.")


def one_of(*choices: str) -> Rule:
    def rule(variable: str, text: str) -> str:
        if text.lower() not in choices:
            raise invalid(variable, text, ", ".join(choices), "supported")
        return text.lower()

    return rule


def number(text: str) -> float:
    """NaN, which fails every comparison, if it is none."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _whole_number(lowest: int) -> Rule:
    def rule(variable: str, text: str) -> str:
        if not ((value := number(text)) >= lowest and value.is_integer()):
            raise invalid(variable, text, f"a whole number from {lowest}")
        return str(int(min(value, _MOST)))

    return rule


def _milliseconds(variable: str, text: str) -> str:
    if not number(text) > 0:
        raise invalid(variable, text, "a number of milliseconds above 0")
    return str(math.ceil(min(number(text), _MOST)))


def _sampler_argument(variable: str, text: str) -> str:
    if os.environ.get("OTEL_TRACES_SAMPLER", "").endswith("traceidratio") and not 0 <= number(text) <= 1:
        raise invalid(variable, text, "a number from 0 to 1")
    return text


def _installed(group: str, *built_in: str) -> set[str]:
    return {*entry_points(group=group).names, *built_in}


def plugin(group: str) -> Rule:
    def rule(variable: str, text: str) -> str:
        installed = _installed(group)
        if text not in installed and text.lower() not in installed:
            raise invalid(variable, text, ", ".join(sorted(installed)) or "no value", "installed")
        return text if text in installed else text.lower()

    return rule


def _plugins(group: str, *built_in: str, if_none_left: str | None = None) -> Rule:
    def rule(variable: str, text: str) -> str | None:
        names = [name for name in map(str.strip, text.split(",")) if name]
        # The search for entry points is slow, and every process of a launch comes here with our defaults.
        installed = set(built_in) if set(names) <= set(built_in) else _installed(group, *built_in)
        names = [name.lower() if name not in installed and name.lower() in installed else name for name in names]
        good = [name for name in names if name in installed]
        kept = ",".join(name for name in good if name != "none") or ("none" if good else None)
        if unknown := [name for name in names if name not in installed]:
            kept = kept or if_none_left
            raise Fault(
                f"{variable} names {_quoted(variable, ','.join(unknown))}, which is not installed. "
                f"Allowed: {', '.join(sorted(installed))}. Using {kept or 'the default'}.",
                kept,
            )
        return kept

    return rule


def _resource_attributes(variable: str, text: str) -> str | None:
    pairs = [pair for pair in text.split(",") if pair.strip()]
    good = [pair for pair in pairs if "=" in pair and pair.partition("=")[0].strip() and _is_text(pair)]
    if bad := [str(at) for at, pair in enumerate(pairs, 1) if pair not in good]:
        raise Fault(
            f"{variable} has an item that is not NAME=VALUE in UTF-8, and is left out: number {', '.join(bad)}. "
            "Write a comma in a value as %2C.",
            ",".join(good) or None,
        )
    return ",".join(good) or None


def _service_name(variable: str, text: str) -> str:
    if not _is_text(text):
        raise invalid(variable, text, "text in UTF-8")
    return text


def _is_text(text: str) -> bool:
    """Python gives a byte that is not UTF-8 as a surrogate, which no exporter can encode."""
    return not any("\ud800" <= char <= "\udfff" for char in text)


def _configuration_file(variable: str, text: str) -> str:
    if not os.path.isfile(text) or find_spec("opentelemetry.configuration") is None:
        raise invalid(variable, text, "a file, if opentelemetry-configuration is installed", "usable")
    return text


SWITCH = one_of("false", "true")
_LIMITED = (
    "ATTRIBUTE_COUNT ATTRIBUTE_VALUE_LENGTH SPAN_ATTRIBUTE_COUNT SPAN_ATTRIBUTE_VALUE_LENGTH SPAN_EVENT_COUNT "
    "SPAN_LINK_COUNT EVENT_ATTRIBUTE_COUNT LINK_ATTRIBUTE_COUNT LOGRECORD_ATTRIBUTE_COUNT "
    "LOGRECORD_ATTRIBUTE_VALUE_LENGTH"
)
RULES: dict[str, Rule] = {
    "OTEL_SDK_DISABLED": SWITCH,
    "OTEL_CONFIG_FILE": _configuration_file,
    "OTEL_SERVICE_NAME": _service_name,
    "OTEL_RESOURCE_ATTRIBUTES": _resource_attributes,
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": _plugins("opentelemetry_resource_detector", "*"),
    "OTEL_PROPAGATORS": _plugins("opentelemetry_propagator", "none"),
    "OTEL_TRACES_SAMPLER": plugin("opentelemetry_traces_sampler"),
    "OTEL_TRACES_SAMPLER_ARG": _sampler_argument,
    "OTEL_METRIC_EXPORT_INTERVAL": _milliseconds,
    "OTEL_METRIC_EXPORT_TIMEOUT": _milliseconds,
    "OTEL_METRICS_EXEMPLAR_FILTER": one_of("trace_based", "always_on", "always_off"),
    "OTEL_PYTHON_CONTEXT": plugin("opentelemetry_context"),
    "OTEL_PYTHON_ID_GENERATOR": plugin("opentelemetry_id_generator"),
    "OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED": SWITCH,
    **{f"OTEL_{limited}_LIMIT": _whole_number(0) for limited in _LIMITED.split()},
}
for _processor in "BSP", "BLRP":
    RULES |= {f"OTEL_{_processor}_{name}": _milliseconds for name in ("SCHEDULE_DELAY", "EXPORT_TIMEOUT")}
    RULES |= {f"OTEL_{_processor}_MAX_{name}_SIZE": _whole_number(1) for name in ("QUEUE", "EXPORT_BATCH")}
for _signal, _maker in zip(SIGNALS, ("TRACER", "METER", "LOGGER"), strict=True):
    RULES |= {
        # A misspelt exporter must not send the signal to the default endpoint.
        f"OTEL_{_signal}_EXPORTER": _plugins(
            f"opentelemetry_{_signal.lower()}_exporter", "otlp", "none", if_none_left="none"
        ),
        f"OTEL_PYTHON_{_maker}_PROVIDER": plugin(f"opentelemetry_{_maker.lower()}_provider"),
        f"OTEL_PYTHON_{_maker}_CONFIGURATOR": plugin(f"_opentelemetry_{_maker.lower()}_configurator"),
    }
