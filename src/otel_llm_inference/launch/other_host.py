"""Processes whose launch began on another host. Those on this one share a folder, and so a reporter."""

import hashlib
import os
import socket
from urllib.parse import quote

from otel_llm_inference.blackbox import location
from otel_llm_inference.journal.heartbeat import Heartbeat
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.launch import folders, ray_variables
from otel_llm_inference.log import logger
from otel_llm_inference.settings import Settings

_RESOURCE = "OTEL_RESOURCE_ATTRIBUTES"


def open_journal(inherited: str, settings: Settings) -> tuple[JournalWriter, bool] | None:
    """The journal, and whether this process is the first on its host. None if the folder cannot be used."""
    name = location.LAUNCH_PREFIX + hashlib.blake2b(os.fsencode(inherited), digest_size=6).hexdigest()
    try:
        folder = folders.chosen_parent(settings) / name
        try:
            folder.mkdir(0o700)
        except FileExistsError:
            return (folders.open_journal(folder, settings), False) if location.is_private(folder) else None
        Heartbeat.create(folder)
        return folders.open_journal(folder, settings), True
    except OSError:
        return None


def prepare_reporter() -> None:
    """An instance id that came with the launch's variables would make two hosts write the same series."""
    pairs = os.environ.get(_RESOURCE, "").split(",")
    for at, pair in enumerate(pairs):
        if pair.partition("=")[0].strip() == "service.instance.id":
            pairs[at] = f"{pair.rstrip()}@{quote(socket.gethostname())}"
            os.environ[_RESOURCE] = ",".join(pairs)
    if ray_variables.withheld:
        names = ", ".join(ray_variables.withheld)
        logger.warning("Set %s on this host too: Ray would show what may be a secret, so it was not passed on.", names)
