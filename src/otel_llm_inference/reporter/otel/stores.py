"""Which store a reporter writes to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otel_llm_inference.blackbox import location
from otel_llm_inference.launch import under_run
from otel_llm_inference.reporter.otel.history import History
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.settings import Settings
from otel_llm_inference.store import folder
from otel_llm_inference.store.folder import Folder, Limits


def history(settings: Settings, launch: Path, resource: Mapping[str, Any], metrics: Metrics) -> History | None:
    """The host's, already started. A recording takes its place."""
    if under_run.is_on() or not settings.history_megabytes:
        return None
    path, name = folder.of_history(settings), launch.name.removeprefix(location.LAUNCH_PREFIX)

    def prepare() -> None:
        location.make(settings)
        path.mkdir(0o700, exist_ok=True)
        location.check_private(path)

    limits = Limits(settings.history_megabytes << 20, settings.history_hours * 3600)
    found = History(Folder(path, name, limits), name, resource, metrics, prepare)
    found.start()
    return found
