"""Keeps credentials out of the engine's log and of `doctor`'s output, both of which are pasted into bug reports."""

import os
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

HIDDEN = "***"
_SECRET_NAME = re.compile(r"HEADER|KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|AUTH")
_IN_URL = re.compile(r"(?<=//)\S*(?=@)|(?<=\?)[^\s)]+")
_SHORTEST = 4  # to hide a shorter word everywhere would garble the text


def holds_secret(variable: str) -> bool:
    return _SECRET_NAME.search(variable) is not None


def redacted(text: str) -> str:
    """Libraries quote a variable in pieces and without its scheme, so its secret words are looked for as well."""
    text = _IN_URL.sub(HIDDEN, text)
    words = {form for word in _secret_words() for form in (word, unquote(word), quote(word, errors="replace"))}
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST:
            text = re.sub(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", HIDDEN, text, flags=re.IGNORECASE)
    return text


def redacted_url(url: str) -> str:
    """For a value that is meant as one URL, however badly it is written."""
    return re.sub(r"(?s)(?<=\?).+", HIDDEN, re.sub(r"(?s)^(\w+://)?.*@", rf"\1{HIDDEN}@", url))


def _secret_words() -> Iterator[str]:
    for variable, value in os.environ.items():
        if not variable.startswith("OTEL_"):
            continue
        if variable.endswith("ENDPOINT"):
            yield from re.split(r"[:/@?#]", value.split("://", 1)[-1].rpartition("@")[0])
        elif variable.endswith("HEADERS"):
            for header in value.split(","):
                yield from unquote(header.split("=", 1)[-1]).split()
        elif variable.endswith(("KEY", "CERTIFICATE")) and "-----BEGIN" in value:  # in place of its file's name
            yield from (value, *value.split())
