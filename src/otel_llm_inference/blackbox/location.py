"""Where the black box is."""

import os
import shlex
import stat
import tempfile
from pathlib import Path

from otel_llm_inference.settings import Settings

LAUNCH_PREFIX = "otel-llm-inference-"


def is_private(folder: Path) -> bool:
    """A real folder of this user's, in which nobody else can plant a file."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022


class LaunchFolder:
    """A launch's folder, which can be made again after something has removed it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._private = [each for each in (*reversed(path.parents), path) if is_private(each)]

    def restore(self) -> None:
        """Raises PermissionError if another user has meanwhile put a folder in the place of one of ours."""
        for each in self._private:
            if not is_private(each):
                each.mkdir(0o700, parents=True, exist_ok=True)
                check_private(each)


def check_private(folder: Path) -> None:
    if not is_private(folder):
        raise PermissionError(f"{folder} is not private to this user")


def path(settings: Settings) -> Path:
    if settings.blackbox_dir:
        return Path(settings.blackbox_dir)
    # /var/tmp is on a local disk and outlives a reboot, which a home folder and /tmp may not be or do.
    is_usable = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if is_usable else tempfile.gettempdir(), f"otel-llm-inference.{os.geteuid()}")


def of_journals(settings: Settings) -> Path:
    return Path(settings.journal_dir) if settings.journal_dir else path(settings)


def command_to_read(record: Path | str) -> str:
    return f"otel-llm-inference blackbox {shlex.quote(str(record))}"


def make(settings: Settings) -> Path:
    folder = path(settings)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not settings.blackbox_dir:
        check_private(folder)
    return folder
