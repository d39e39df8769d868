"""Moves the reporter off the cores that the engine is pinned to, which it has inherited."""

import os

from otel_llm_inference import settings
from otel_llm_inference.log import logger


def choose_cpus(choice: str) -> None:
    """Call it before any thread starts: each has an affinity of its own."""
    if choice == "inherit" or not hasattr(os, "sched_setaffinity"):
        return
    try:
        if choice == "auto":
            engines = os.sched_getaffinity(0)
            os.sched_setaffinity(0, range(settings.MAX_CPUS))  # the kernel cuts this down to the container's cpuset
            os.sched_setaffinity(0, os.sched_getaffinity(0) - engines or engines)
        else:
            os.sched_setaffinity(0, settings.cpu_list(choice))
    except OSError as error:
        if choice != "auto":
            logger.warning("The reporter cannot run on the CPUs %s, and shares the engine's: %s", choice, error)
