"""Takes a launch's variables to Ray actors. Where vLLM copies only some, it copies those that start `VLLM_`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode

# Set only while actors are made, and removed on arrival: vLLM objects to such names as it reads its arguments.
VARIABLE = "VLLM_OTEL_LLM_INFERENCE"
_OURS = re.compile(r"_?OTEL_")
# These become part of an actor's runtime environment, which Ray keeps, shows and may log.
_SECRET_NAME = re.compile(r"HEADERS|API_?KEY|TOKEN|SECRET|PASSWORD")
_SECRET_IN_URL = re.compile(r"://[^/]*@|://.*\?")
_WITHHELD = "withheld"

withheld: list[str] = []  # the variables that the parent has, and this process has not


@contextmanager
def packed() -> Iterator[None]:
    ours = {name: value for name, value in os.environ.items() if _OURS.match(name)}
    secret = [name for name, value in ours.items() if _SECRET_NAME.search(name) or _SECRET_IN_URL.search(value)]
    sent = [(_WITHHELD, name) if name in secret else (name, value) for name, value in ours.items()]
    os.environ[VARIABLE] = urlencode([*sent, *((_WITHHELD, name) for name in withheld)], errors="surrogateescape")
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)


def unpack() -> None:
    """The host's own values win, as they do where vLLM copies every variable."""
    for name, value in parse_qsl(os.environ.pop(VARIABLE, ""), errors="surrogateescape"):
        if _OURS.match(name):
            os.environ.setdefault(name, value)
        elif name == _WITHHELD and value not in os.environ:
            withheld.append(value)
