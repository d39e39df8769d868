"""A thread of the reporter that puts its launch's folder and heartbeat back, as after a tmp cleaner."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from otel_llm_inference.blackbox.location import LaunchFolder
from otel_llm_inference.journal.heartbeat import Heartbeat

CHECK_SECONDS = 0.2


class Upkeep:
    """Starts at once. `on_replaced` is called if another reporter has taken over meanwhile."""

    def __init__(self, folder: Path, heartbeat: Heartbeat, on_replaced: Callable[[], object]) -> None:
        self._folder, self._heartbeat, self._on_replaced = LaunchFolder(folder), heartbeat, on_replaced
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otel-llm-inference upkeep", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stop.wait(CHECK_SECONDS):
            with suppress(OSError):  # the engine's processes warn of a folder that cannot be used
                self._folder.restore()
                if not self._heartbeat.restore(self._folder.path):
                    self._on_replaced()
                    return

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()
