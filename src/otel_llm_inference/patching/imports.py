"""Waits for modules to be imported. A process with no engine loads nothing else of the patching."""

import re
from collections.abc import Callable
from typing import Any

import wrapt

from otel_llm_inference.patching.guard import guard

# wrapt cannot withdraw an import callback, so one from before `stop_waiting` is told apart by this.
_generation = 0


def when_imported(module: str, name: str, action: Callable[[Any], None]) -> None:
    """Run `action` once `module` is imported, or now if it has been. Its errors never fail the import."""
    generation = _generation

    def contained(imported: Any) -> None:
        if generation == _generation:
            try:
                action(imported)
            except Exception as error:
                guard(name).failed(error)

    wrapt.register_post_import_hook(contained, module)


def stop_waiting() -> None:
    global _generation
    _generation += 1


def release_of(package: object) -> tuple[int, ...]:
    """Its major and minor version."""
    return tuple(map(int, re.findall(r"\d+", str(getattr(package, "__version__", "")))[:2]))
