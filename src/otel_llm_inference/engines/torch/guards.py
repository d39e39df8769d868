"""A failed guard's text, without the values that it quotes: they may be a prompt or its tokens."""

import re

_TEXT = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_TUPLE = rf"""\((?:{_TEXT}|[^'"()]|\((?:{_TEXT}|[^'"()])*\))*\)"""
# A bracket round arithmetic on sizes has no comma. A collection reaches to the comment that torch appends.
_COLLECTION = rf"(?:frozenset\(|dict_keys\(|[\[{{]|\((?=\(*(?:{_TEXT}|[^()]*,)))(?:{_TEXT}|(?!  #).)*"
_COMPARED = re.compile(rf"(==\s*)(?:{_TEXT}|{_COLLECTION})")
_LOOKED_UP = re.compile(rf"(___dict_contains\(|__contains__\([^,]*, )(?:{_TEXT}|{_TUPLE})")
# A key like `kwargs['input_ids']` is part of an input's name.
_KEY = re.compile(rf"(?<=[\w\])])\[(?!'\w{{1,40}}'\])(?:{_TEXT}|{_TUPLE})\]")


def without_values(reason: str) -> str:
    line = _KEY.sub("[...]", reason.partition("\n")[0].strip())
    return _LOOKED_UP.sub(r"\1...", _COMPARED.sub(r"\1...", line))
