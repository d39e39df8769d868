"""Writes a reporter's spans and metrics into the recording of `run`."""

from collections.abc import Mapping
from typing import Any

from otel_llm_inference.launch import under_run
from otel_llm_inference.reporter.otel.history import History
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.store.folder import Folder


class Recorder(History):
    """A history that takes the place of the exporters, and ends when `run` does."""

    keeps_unsampled = False
    begins_with_a_write = False  # the cap spares the first file, which must hold the start of the run

    def __init__(self, folder: Folder, launch: str, resource: Mapping[str, Any], metrics: Metrics, spans: int) -> None:
        """`spans` may wait to be written."""
        super().__init__(folder, launch, resource, metrics, prepare=lambda: None)
        self.max_waiting_spans = spans

    def _is_due(self) -> bool:
        """Nothing is held back for a backlog, because Ctrl-C may end the wait for it."""
        return True

    def _is_wanted(self) -> bool:
        return not under_run.has_left()

    def _failed(self, spans: int, cause: str) -> None:
        """A disk that is full cannot take the count of what it lost, so `run` is told too."""
        super()._failed(spans, cause)
        if spans or self._stop.is_set():  # the next chunk makes up for metrics
            under_run.note_unwritten(cause)
