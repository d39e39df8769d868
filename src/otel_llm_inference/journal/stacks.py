"""How a process gives the reporter its stacks: its watchdog writes them to a file beside its journal."""

import faulthandler
import os
from pathlib import Path


def path_beside(journal: Path) -> Path:
    return journal.with_suffix(".stacks")


def write(journal: Path) -> None:
    """faulthandler keeps the GIL throughout, so no thread can leave a frame while it is read."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(path_beside(journal), flags, 0o600), "wb") as file:
        faulthandler.dump_traceback(file)
