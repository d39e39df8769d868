"""How many threads torch computes with on the CPU. The reporter finds out whether they have the cores for it."""

import os
import sys
from contextlib import suppress

from otel_llm_inference import launch
from otel_llm_inference.journal.events import ThreadPoolSeen


def describe(engine: str) -> None:
    """Call this on the worker's thread, since OpenMP keeps the number for each thread."""
    with suppress(Exception):  # there is no torch
        threads, variables = int(sys.modules["torch"].get_num_threads()), os.environ
        is_passive = variables.get("OMP_WAIT_POLICY", "").lower() == "passive" or variables.get("GOMP_SPINCOUNT") == "0"
        ranks = variables.get("LOCAL_WORLD_SIZE", "")
        launch.describe(ThreadPoolSeen(engine, threads, is_passive, int(ranks) if ranks.isdecimal() else 1))
