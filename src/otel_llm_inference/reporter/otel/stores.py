"""Which store a reporter writes to."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otel_llm_inference.blackbox import location
from otel_llm_inference.launch import under_run
from otel_llm_inference.reporter.otel.history import History
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.reporter.otel.recorder import Recorder
from otel_llm_inference.settings import Settings
from otel_llm_inference.store import folder
from otel_llm_inference.store.folder import Folder, Limits


def history(settings: Settings, launch: Path, resource: Mapping[str, Any], metrics: Metrics) -> History | None:
    """The host's, already started. A recording takes its place."""
    if under_run.is_on() or not settings.history_megabytes:
        return None
    path, name = folder.of_history(settings), _name_of(launch)

    def prepare() -> None:
        location.make(settings)
        path.mkdir(0o700, exist_ok=True)
        status = path.lstat()
        # Kubernetes opens a volume's folders to the pod's group each time that it mounts them.
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and status.st_mode & 0o077:
            path.chmod(0o700)
        location.check_private(path)

    limits = Limits(settings.history_megabytes << 20, settings.history_hours * 3600)
    found = History(Folder(path, name, limits), name, resource, metrics, prepare)
    found.start()
    return found


def recording(launch: Path, resource: Mapping[str, Any], metrics: Metrics, waiting_spans: int) -> Recorder | None:
    """That of `run`, already started, if this process can write there."""
    if (target := under_run.recording()) is None:
        return None
    (path, cap), name = target, _name_of(launch)
    found = Recorder(Folder(path, name, Limits(cap, keeps_start=True)), name, resource, metrics, waiting_spans)
    found.start()
    return found


def _name_of(launch: Path) -> str:
    return launch.name.removeprefix(location.LAUNCH_PREFIX)
