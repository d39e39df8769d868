"""What the engine's processes and the reporter have in common when they set up an OpenTelemetry SDK."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from otel_llm_inference.log import logger
from otel_llm_inference.otel_setup import standard_variables
from otel_llm_inference.redaction import redacted

EXIT_SECONDS = 3.0  # for one wait
_exit_seconds_left = 4.0  # for all of a process's waits together

DEFAULTS = {
    "OTEL_TRACES_EXPORTER": "otlp",
    "OTEL_METRICS_EXPORTER": "otlp",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    "OTEL_METRIC_EXPORT_INTERVAL": "5000",
    # vLLM kills its own processes at shutdown, with whatever spans they still hold.
    "OTEL_BSP_SCHEDULE_DELAY": "500",
}
DEFAULT_SERVICE_NAME = "llm-inference"


class SdkChanged(Exception):
    """The installed OpenTelemetry SDK differs from the ones that we know, in a part that is not public."""

    FIX = "Upgrade otel-llm-inference, or install the OpenTelemetry packages that you had before."

    def __init__(self, member: str, consequence: str) -> None:
        super().__init__(f"This release of the OpenTelemetry SDK has changed {member}, so {consequence}.")

    def warn(self) -> None:
        logger.warning("%s %s", self, self.FIX)


def setting(variable: str) -> str:
    return os.environ.get(variable, "").strip() or DEFAULTS[variable]


def exporter_names(signal: str) -> list[str]:
    names = map(str.strip, setting(f"OTEL_{signal.upper()}_EXPORTER").split(","))
    return [name for name in names if name.lower() != "none"]


def service_is_named() -> bool:
    pairs = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",")
    named_as_attribute = any(pair.partition("=")[0].strip() == "service.name" for pair in pairs)
    return named_as_attribute or bool(os.environ.get("OTEL_SERVICE_NAME"))


def is_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


class _OnceAMinute(logging.Handler):
    """A handler that passes on one of the exporters' warnings a minute, without credentials."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._next = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + 60
            cause = redacted(record.getMessage())[:400]
            logger.warning("Telemetry is not getting through; is the collector up? %s", cause)


class _EachOnce(logging.Filter):
    """A filter that lets each distinct message through once."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = str(record.msg) not in self._said
        self._said.add(str(record.msg))
        return is_new


_each_once = _EachOnce()


def quieten_limits() -> None:
    """The SDK logs a line for every attribute that a limit cuts."""
    logging.getLogger("opentelemetry.attributes").addFilter(_each_once)


def quieten_exporters() -> None:
    """Call this before an SDK is set up, or a bad variable or a dead collector would fill the engine's log."""
    standard_variables.correct()
    quieten_limits()
    exporters = logging.getLogger("opentelemetry.exporter")
    if not exporters.handlers:
        exporters.addHandler(_OnceAMinute())
        exporters.propagate = False


@contextmanager
def exit_wait() -> Iterator[float]:
    """The seconds that this wait may take. A dead collector holds up each one in turn, so they share a limit."""
    global _exit_seconds_left
    began = time.monotonic()
    try:
        yield max(0.0, min(EXIT_SECONDS, _exit_seconds_left))
    finally:
        _exit_seconds_left -= time.monotonic() - began


def run_at_exit(*jobs: Callable[[], object]) -> None:
    with exit_wait() as seconds:
        run_briefly(*jobs, seconds=seconds)


def run_briefly(*jobs: Callable[[], object], seconds: float = EXIT_SECONDS) -> None:
    """Run the jobs side by side and give up on them in time: the SDK ignores its own timeouts."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # early Python 3.12 starts no thread at exit
            thread.run()
    for thread in threads:
        if thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))
