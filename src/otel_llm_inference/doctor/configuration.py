"""The settings in force, and those that would lose data."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from otel_llm_inference import native, sdk_setup, settings
from otel_llm_inference.blackbox import location
from otel_llm_inference.doctor.check import Check

_SECRET = re.compile(r"HEADERS|KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL")
_IN_URL = re.compile(r"(?<=//)[^/\s]*(?=@)|(?<=\?)[^\s)]+")


def redacted(text: str) -> str:
    """This output is pasted into bug reports: a URL's user, password and query are left out."""
    return _IN_URL.sub("***", text)


@contextmanager
def overheard(source: logging.Logger) -> Iterator[list[str]]:
    """What is logged meanwhile comes here, in place of stderr."""
    messages: list[str] = []

    class Listener(logging.Handler):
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
    for complaint in complaints:
        yield Check("problem", complaint, "Correct the variable, or unset it.")
    yield _journal_folder(chosen)
    if native.extension is None:
        text = "The C extension is not in use. The signals are the same, but each step costs the engine more."
        yield Check("note", text, "Install again where there are a C compiler and Python's headers.")
    else:
        yield Check("ok", "the C extension is in use")
    sampler, ratio = os.environ.get("OTEL_TRACES_SAMPLER", ""), os.environ.get("OTEL_TRACES_SAMPLER_ARG", "")
    if sampler.endswith("always_off") or (sampler.endswith("ratio") and re.fullmatch(r"0\.?0*", ratio.strip())):
        text = "The sampler starts no request trace. Metrics, start-up and compiles are still sent."
        yield Check("note", text, "Unset OTEL_TRACES_SAMPLER to see requests.")
    yield Check("ok", "in force:")
    ours = {name: getattr(chosen, setting.name) for name, setting in settings.VARIABLES.items()}
    standard = {name: value for name, value in sorted(os.environ.items()) if name.startswith("OTEL_")}
    for name, value in (sdk_setup.DEFAULTS | standard | ours).items():
        shown = str(value).lower() if isinstance(value, bool) else redacted(str(value))
        shown = "***" if _SECRET.search(name) and name not in ours else shown
        yield Check("detail", f"{name}={shown}" + ("" if name in given and name in standard else " (default)"))


def _journal_folder(chosen: settings.Settings) -> Check:
    folder = existing = os.path.abspath(location.of_journals(chosen))
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK):
        return Check("ok", f"journals go to {folder}")
    fix = f"Set {settings.PREFIX}{'JOURNAL' if chosen.journal_dir else 'BLACKBOX'}_DIR to a folder that can."
    return Check("problem", f"The folder for journals, {folder}, cannot be written.", fix)
