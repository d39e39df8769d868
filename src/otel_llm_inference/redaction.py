"""Keeps credentials out of telemetry, logs and `doctor`'s output, all of which are pasted into bug reports."""

import os
import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from urllib.parse import quote, unquote

HIDDEN = "***"
MAX_NAME_CHARACTERS = 8192  # A client can choose a name, and the search for a password is quadratic at worst.
_SECRET_NAME = re.compile(r"HEADER|KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|AUTH")
# A password may have a slash in it, a port is no password, and `pathlib` makes one slash of the scheme's two.
_USER_INFO = re.compile(r"(:/{1,2}+)((?:[^\s/:@]*+:(?!\d{1,5}[/?#])[^\s@]*+)?+[^\s/?]*)@")
_QUERY = re.compile(r"(\?|#(?=\w+=))[^\s)]+")
_CREDENTIAL_WORD = r"token|secret|passw(?:or)?d|credentials?|signature|(?:api|access|account|private|secret)[ _-]?key"
_CREDENTIAL_SETTING = re.compile(rf"(?:{_CREDENTIAL_WORD}|[_-]key)$", re.IGNORECASE)
_LABELLED = re.compile(
    rf"""((?:authorization|cookie)['"]?\s*[:=,]\s*b?['"]?)[^'"\n]+"""
    rf"""|(\bbearer\s+['"]?)[^\s'"]+"""
    rf"""|((?:{_CREDENTIAL_WORD})['"]?\s*[:=]\s*)(?:b?'[^'\n]*'|b?"[^"\n]*"|[^\s'"]+)""",
    re.IGNORECASE,
)
# These are the forms of Hugging Face, OpenAI, GitHub and AWS keys, and of JSON web tokens.
_KNOWN_KEY = re.compile(r"\b(?:(?:hf|gh[opsu])_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.[\w.-]+)")
_SHORTEST = 4  # To hide a shorter word everywhere would garble the text.


def holds_secret(variable: str) -> bool:
    return _SECRET_NAME.search(variable) is not None


def redacted(text: str) -> str:
    """A message without credentials. Libraries quote them in pieces, so the process's own are looked for as well."""
    secrets = {*_secret_words(), *_user_info_in(text)}
    text = _LABELLED.sub(lambda found: found[found.lastindex or 0] + HIDDEN, _without_url_secrets(text))
    text = _KNOWN_KEY.sub(HIDDEN, text)
    words = {form for word in secrets for form in (word, unquote(word), quote(word, errors="replace"))}
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST:
            text = re.sub(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", HIDDEN, text, flags=re.IGNORECASE)
    return text


def redacted_name(name: str) -> str:
    """The name of a model, an adapter or a setting's value, which may be a URL. `org/model@main` stays as it is."""
    if "@" in name or "?" in name or "#" in name:
        return _without_url_secrets(name[:MAX_NAME_CHARACTERS])
    return name


def redacted_url(url: str) -> str:
    """For a value that is meant as one URL, however badly it is written."""
    return re.sub(r"(?s)(?<=\?).+", HIDDEN, re.sub(r"(?s)^(\w+://)?.*@", rf"\1{HIDDEN}@", url))


def _without_url_secrets(text: str) -> str:
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(rf"\1{HIDDEN}@", text))


def _user_info_in(text: str) -> Iterator[str]:
    """Each URL's password, or its user's name where that stands alone as a token."""
    for _, user_info in _USER_INFO.findall(text):
        yield user_info.partition(":")[2] or user_info


def _secret_words() -> Iterator[str]:
    arguments = list(map(str, sys.argv))  # A program may have put paths or numbers there.
    flags = [word.partition("=")[::2] if "=" in word else (word, after) for word, after in pairwise([*arguments, ""])]
    for name, value in (*os.environ.items(), *(flag for flag in flags if flag[0].startswith("--"))):
        if name.startswith("OTEL_"):
            yield from _secret_words_in_standard_variable(name, value)
        elif _CREDENTIAL_SETTING.search(name) and value.lower() not in ("true", "false"):
            yield value.strip()
        else:
            yield from _user_info_in(value[:MAX_NAME_CHARACTERS])
    for word in arguments:
        yield from _user_info_in(word[:MAX_NAME_CHARACTERS])


def _secret_words_in_standard_variable(variable: str, value: str) -> Iterator[str]:
    if variable.endswith("ENDPOINT"):
        yield from re.split(r"[:/@?#]", value.split("://", 1)[-1].rpartition("@")[0])
    elif variable.endswith("HEADERS"):
        for header in value.split(","):
            yield from unquote(header.split("=", 1)[-1]).split()
    elif variable.endswith(("KEY", "CERTIFICATE")) and "-----BEGIN" in value:  # in place of its file's name
        yield from (value, *value.split())
