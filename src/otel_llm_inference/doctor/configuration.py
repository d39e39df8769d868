"""The settings and exporters in force, and those that would lose data."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches

from opentelemetry import environment_variables as api_variables
from opentelemetry.sdk import environment_variables as sdk_variables

from otel_llm_inference import native, settings
from otel_llm_inference.doctor import Check, folders, variables
from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import sdk_setup, standard_variables
from otel_llm_inference.redaction import HIDDEN, holds_secret, redacted, redacted_url


@contextmanager
def overheard(source: logging.Logger) -> Iterator[list[str]]:
    """What is logged meanwhile comes here, in place of stderr."""
    messages: list[str] = []

    class Listener(logging.Handler):
        """A log handler that collects the messages."""

        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    listener = Listener(logging.WARNING)
    source.addHandler(listener)
    try:
        yield messages
    finally:
        source.removeHandler(listener)


def checks(chosen: settings.Settings, complaints: list[str], given: Mapping[str, str]) -> Iterator[Check]:
    """`given` is the environment before any distro added its defaults."""
    with overheard(logger) as of_distros_defaults:
        standard_variables.correct()
    for complaint in complaints + of_distros_defaults:
        yield Check("problem", complaint, "Correct the variable, or unset it.")
    yield from _misspelt(given)
    yield from folders.checks(chosen)
    if native.extension is None:
        text = "The C extension is not in use. The signals are the same, but each step costs the engine more."
        fix = "Install again with a C compiler and Python's headers, or from a wheel that was built with them."
        yield Check("note", text, fix)
    else:
        yield Check("ok", "the C extension is in use, which lowers our cost to each step")
    sampler, ratio = os.environ.get("OTEL_TRACES_SAMPLER", ""), os.environ.get("OTEL_TRACES_SAMPLER_ARG", "")
    if sampler.endswith("always_off") or (sampler.endswith("ratio") and re.fullmatch(r"0\.?0*", ratio.strip())):
        text = "The sampler starts no request trace. Metrics, start-up and compiles are still sent."
        yield Check("note", text, "Unset OTEL_TRACES_SAMPLER to see requests.")
    yield Check("ok", "these settings are in force:")
    ours = {name: getattr(chosen, setting.name) for name, setting in settings.VARIABLES.items()}
    standard = {name: value for name, value in sorted(os.environ.items()) if name.startswith("OTEL_")}
    for name, value in (sdk_setup.DEFAULTS | standard | ours).items():
        shown = str(value).lower() if isinstance(value, bool) else str(value) if name in ours else _shown(name, value)
        yield Check("detail", f"{name}={shown}" + ("" if name in given and name in standard else " (default)"))


def _shown(variable: str, value: str) -> str:
    if holds_secret(variable) or "-----BEGIN" in value:
        return HIDDEN
    return redacted_url(value) if "ENDPOINT" in variable else redacted(value)


def _misspelt(given: Mapping[str, str]) -> Iterator[Check]:
    """Only a note: the variable may be another package's."""
    known = {*variables.NAMES, *vars(api_variables), *vars(sdk_variables)}
    for name in sorted(name for name in given if name.startswith("OTEL_") and name not in known):
        for meant in get_close_matches(name, variables.NAMES, 1, 0.93):
            yield Check("note", f"{name} is not a standard variable, and the SDK ignores it.", f"Did you mean {meant}?")


def exporter_checks(given: Mapping[str, str], offline: bool) -> Iterator[Check]:
    """`given` is the environment as the user set it: an exporter that a bad variable turned off is reported there."""
    names = "OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"
    if silent := [name for name in names if _is_none(given.get(name, ""))]:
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
