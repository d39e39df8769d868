"""Checks the standard `OTEL_*` variables before an SDK reads them.

Given a bad one the SDK raises, prints a traceback in every process, or quotes a secret. So each is mended in the
environment, which also keeps this process's children from reporting it again.
"""

import os

from otel_llm_inference.log import logger, printable
from otel_llm_inference.otel_setup.standard_variables import otlp
from otel_llm_inference.otel_setup.standard_variables.rules import RULES, Fault

REPORTED = "_OTEL_LLM_INFERENCE_REPORTED"  # the bad variables that are left as they are
_SDK_QUEUE, _SDK_BATCH = 2048, 512
_ALL_RULES = RULES | otlp.RULES  # the second depend on the exporters and protocols that the first have mended
NAMES = tuple(_ALL_RULES)


def mend() -> None:
    for variable, rule in _ALL_RULES.items():
        given = os.environ.get(variable)
        if given is None or (not given.strip() and variable.endswith("_LIMIT")):  # to the SDK that is no limit
            continue
        try:
            _set(variable, rule(variable, given.strip()) if given.strip() else None)
        except Fault as fault:
            _report(variable, fault)
    for processor in "BSP", "BLRP":
        _fit_batch_in_queue(f"OTEL_{processor}_MAX_EXPORT_BATCH_SIZE", f"OTEL_{processor}_MAX_QUEUE_SIZE")
    if os.environ.get("OTEL_TRACES_SAMPLER", "").endswith("traceidratio"):
        os.environ.setdefault("OTEL_TRACES_SAMPLER_ARG", "1.0")


def _set(variable: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = value


def _report(variable: str, fault: Fault) -> None:
    reported = os.environ.get(REPORTED, "").split()
    if fault.instead == os.environ[variable].strip():
        if variable in reported:
            return
        os.environ[REPORTED] = " ".join([*reported, variable])
    _set(variable, fault.instead)
    logger.warning("%s", printable(fault.message))


def _fit_batch_in_queue(batch: str, queue: str) -> None:
    room = int(os.environ.get(queue, _SDK_QUEUE))
    if int(os.environ.get(batch, _SDK_BATCH)) > room:
        if batch in os.environ:
            logger.warning("%s=%s is above %s, which is %d. Using %d.", batch, os.environ[batch], queue, room, room)
        os.environ[batch] = str(room)
