"""Whether anything is exported, and then whether the endpoint takes it."""

from collections.abc import Iterator, Mapping

from otel_llm_inference.doctor.check import Check
from otel_llm_inference.otel_setup import sdk_setup


def checks(given: Mapping[str, str], offline: bool) -> Iterator[Check]:
    """`given` is the environment as the user set it: an exporter that a bad variable turned off is reported there."""
    variables = "OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"
    if silent := [name for name in variables if _is_none(given.get(name, ""))]:
        text, fix = f"{' and '.join(silent)}: none, so that is not sent.", "Unset it, or set it to otlp."
        yield Check("problem" if len(silent) == 2 else "note", text, fix)
    if "otlp" not in sdk_setup.exporter_names("traces") or sdk_setup.is_disabled():
        yield Check("note", "Traces are not sent by OTLP, so no test span was sent.")
    elif offline:
        yield Check("note", "With --offline no test span was sent, so the collector is not checked.")
    else:
        from otel_llm_inference.doctor import endpoint  # even to import its HTTP client opens a socket

        yield endpoint.check()


def _is_none(names: str) -> bool:
    return {name.strip().lower() for name in names.split(",")} == {"none"}
