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
    if not settings.blackbox_dir and not is_private(folder):
        raise PermissionError(f"{folder} is not private to this user")
    return folder
