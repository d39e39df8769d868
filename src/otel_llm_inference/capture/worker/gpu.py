"""Which GPU a worker runs on. CUDA's indices are not NVML's, so only its UUID names it to another process."""

import sys
from contextlib import suppress

from otel_llm_inference import launch
from otel_llm_inference.journal.events import GpuSeen


def describe(engine: str, rank: int) -> None:
    """Call this on the worker's thread. It opens no context, and reads only properties that torch has kept."""
    with suppress(Exception):  # there is no torch, or a plugin has put another device in CUDA's place
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            launch.describe(GpuSeen(engine, rank, str(cuda.get_device_properties(cuda.current_device()).uuid)))
