"""Finds an OpenTelemetry SDK that PYTHONPATH puts ahead of the one installed with us, as the Operator's is."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path


def version_in(folder: str, distribution: str = "opentelemetry_sdk") -> str | None:
    found = next(Path(folder).glob(f"{distribution}-*.dist-info"), None)
    return None if found is None else found.stem.removeprefix(f"{distribution}-")


def folders(path: Sequence[str]) -> list[str]:
    """Empty unless an SDK lies beside our package: only that one is known to meet our requirements."""
    named = {os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each}
    ahead: list[str] = []
    for folder in path:
        if version_in(folder):
            if version_in(folder, "otel_llm_inference"):
                return ahead
            if folder in named:
                ahead.append(folder)
    return []


def reporter_path() -> list[str]:
    """`sys.path` for a process that is started with `-S`, and must import us and the SDK that came with us."""
    return moved_last([*filter(None, sys.path), str(Path(__file__).parents[2])])


def moved_last(path: Sequence[str]) -> list[str]:
    """It stays on the path, for the samplers, detectors and propagators that the pod's variables may name."""
    injected = folders(path)
    return [each for each in path if each not in injected] + injected
