"""Gives a process a new journal when its file is removed or emptied, or its disk fills up."""

import threading
import time

from otel_llm_inference.blackbox.location import LaunchFolder
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.log import logger

RETRY_SECONDS = 5.0
WARNING_SECONDS = 600.0


class Repair:
    """The repairs of one process's journal."""

    def __init__(self, writer: JournalWriter) -> None:
        self._writer, self._folder = writer, LaunchFolder(writer.path.parent)
        self._lock = threading.Lock()
        self._next_try = 0.0
        self._next_warnings = {True: 0.0, False: 0.0}  # by whether the repair worked

    def run(self, is_last_chance: bool = False) -> bool:
        """Return whether the journal has got a new file."""
        with self._lock:
            if (time.monotonic() < self._next_try and not is_last_chance) or not (fault := self._writer.fault()):
                return False
            try:
                self._folder.restore()
                self._writer.renew()
            except OSError as error:
                self._next_try = time.monotonic() + RETRY_SECONDS
                self._warn(False, f"{fault}, and a new one cannot be made yet: {error}")
                return False
            self._warn(True, f"{fault}, so a new one has taken its place")
            return True

    def _warn(self, has_worked: bool, what: str) -> None:
        if time.monotonic() >= self._next_warnings[has_worked]:
            self._next_warnings[has_worked] = time.monotonic() + WARNING_SECONDS
            logger.warning(
                "The journal %s %s. The engine is not affected, and llm_inference.dropped counts any loss. Set "
                "OTEL_LLM_INFERENCE_JOURNAL_DIR to a folder that has room and that nothing cleans.",
                self._writer.path,
                what,
            )
