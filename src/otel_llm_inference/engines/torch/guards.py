"""A failed guard's text, without the values that it quotes: they may be a prompt or its tokens."""

import re
from collections.abc import Iterable

from otel_llm_inference import text

GUARD_CHARACTERS = 300
_TEXT = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_TUPLE = rf"""\((?:{_TEXT}|[^'"()]|\((?:{_TEXT}|[^'"()])*\))*\)"""
# A bracket round arithmetic on sizes has no comma. A collection reaches to the comment that torch appends.
_COLLECTION = rf"(?:frozenset\(|dict_keys\(|[\[{{]|\((?=\(*(?:{_TEXT}|[^()]*,)))(?:{_TEXT}|(?!  #).)*"
_COMPARED = re.compile(rf"(==\s*)(?:{_TEXT}|{_COLLECTION})")
_LOOKED_UP = re.compile(rf"(___dict_contains\(|__contains__\([^,]*, )(?:{_TEXT}|{_TUPLE})")
# A key like `kwargs['input_ids']` is part of an input's name.
_KEY = re.compile(rf"(?<=[\w\])])\[(?!'\w{{1,40}}'\])(?:{_TEXT}|{_TUPLE})\]")
_TYPE_CHECK = re.compile(r"___check_type_id\((.+), \d+\), type=<class '(?:[\w<>]+\.)*(\w+)'>")


def without_values(reason: str) -> str:
    line = _KEY.sub("[...]", reason.partition("\n")[0].strip())
    return _LOOKED_UP.sub(r"\1...", _COMPARED.sub(r"\1...", line))


def by_variant(reasons: Iterable[str]) -> dict[str, str]:
    """torch puts the variant's compile id before each guard, and a line of source after it."""
    parts = (reason.partition("  # ")[0].partition(": ") for reason in reasons)
    return {id: guard.strip()[:GUARD_CHARACTERS] for id, _, guard in parts}


def is_about_size(guard: str) -> bool:
    return text.SIZE_GUARD.search(guard) is not None


def change_of_type(guard: str) -> list[str]:
    """For an object deeper than the arguments. torch's own text leads with the type's address."""
    found = _TYPE_CHECK.match(guard)
    return [f"{found[1]} is no longer {found[2]}"] if found else []
