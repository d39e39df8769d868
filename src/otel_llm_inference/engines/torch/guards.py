"""What torch says of guards and graph breaks, without the values that it quotes: they may be a prompt or its tokens.

Names, types, flags and sizes stay. Any other string or number is left out unless it is known to be part of a name.
"""

import re
from collections.abc import Collection, Iterable

from otel_llm_inference import text

GUARD_CHARACTERS = 300
LEFT_OUT = "..."
_TEXT = r"""(?:\bb)?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_NUMBER = r"(?<![\w.])-?\d[\w.]*(?:(?<=e)[+-]\d+)?"
_CLASS = r"<class '[\w.<>]+'>"
_DIMENSION = r"\.(?:size\(\)|stride\(\)|shape)\[\d+\]"
# torch puts a tensor's name in quotes, and does not escape the quotes of the keys in that name.
_ABOUT_TENSOR = re.compile(r"(tensor '|expected type of ')(.*)(' (?:[\w ]+ mismatch|to be a tensor type)\b.*)")
_SUBSCRIPT = re.compile(rf"""(?<=[\w\])])\[(?:{_TEXT}|[^'"\]])*+\]""")
_NAMESPACE = re.compile(r"(?:\._(?:modules|parameters|buffers)|\.__\w+__|\.size\(\)|\.stride\(\)|\.shape|\bG)$")
_CODE = re.compile(rf"""(?:{_TEXT}|(?!  #)[^'"])*+(?:['"].*)?""")
_LOCATION = re.compile(r"  # ([^\s'\"]+:\d+ in [\w<>.]+)")
_COMPARISON = re.compile(rf"""((?:{_TEXT}|[^'"])*?(?:== |type=|against ))(.*)""")
_HARMLESS_OPERAND = re.compile(rf"True|False|None|torch\.\w+|{_CLASS}")
_LITERAL = re.compile(rf"""({_CLASS}|{_SUBSCRIPT.pattern})|{_TEXT}|{_NUMBER}|['"].*""")
_SIZE = re.compile(
    rf"[\w.]+(?:\[[^\]]*\][\w.]*)*?(?:{_DIMENSION}|\.storage_offset\(\))|(?:\b|_)len(?:__)?\((?:[^()]|\([^()]*\))*\)"
)
_ARITHMETIC = re.compile(r"(?:[\d\s()+*/%<>=!,.-]|\b(?:and|or|not|min|max|math\.\w+|set\._|frozenset\._))*+")
_TYPE_CHECK = re.compile(r"___check_type_id\((.+), \.\.\.\), type=<class '(?:[\w<>]+\.)*(\w+)'>")


def without_values(reason: str, names: Collection[str] = ()) -> str:
    """`names` are the keys that are known to be the program's own words, as `'input_ids'` or `kwargs['mask']`."""
    line = reason.partition("\n")[0].strip()
    id, guard = found.groups() if (found := re.match(r"(!?[\d/_-]+: )(.*)", line)) else ("", line)
    if tensor := _ABOUT_TENSOR.fullmatch(guard):
        return id + tensor[1] + without_keys(tensor[2], names) + tensor[3]
    code = _CODE.match(guard)[0]  # type: ignore[index]  # It matches any text.
    # Of the comment only the location stays, since its line of source and its hints can have values too.
    location = _LOCATION.search(guard, len(code))
    code = without_keys(code.partition(" (HINT: ")[0].strip(), names)
    if not _compares_only_sizes(code):
        if (comparison := _COMPARISON.match(code)) and not _HARMLESS_OPERAND.fullmatch(comparison[2]):
            code = comparison[1] + LEFT_OUT
        code = _LITERAL.sub(lambda found: found[0] if found[1] or found[0] in names else LEFT_OUT, code)
    return id + code + (f"  # {location[1]}" if location else "")


def without_keys(source: str, names: Collection[str]) -> str:
    """A word or a token id can be a dictionary's key or a list's index, and so part of what torch calls a variable."""

    def shown(key: re.Match[str]) -> str:
        before = source[max(0, key.start() - 100) : key.start()]
        variable = re.split(r"[^\w.\]]", before)[-1]
        is_name = key[0][1:-1] in names or variable + key[0] in names or _NAMESPACE.search(before)
        return key[0] if is_name else f"[{LEFT_OUT}]"

    return _SUBSCRIPT.sub(shown, source)


def _compares_only_sizes(code: str) -> bool:
    rest, sizes = _SIZE.subn("", code)
    return sizes > 0 and _ARITHMETIC.fullmatch(rest) is not None


def cause_of_break(message: str) -> str:
    """Recent releases of torch begin with a fixed title. Older ones quote the call's arguments in the first line."""
    line = re.sub(r"(?<=Variable)\(.*", "", message.strip().partition("\n")[0])
    return re.sub(rf"""(?<!\w)(?:b?['"].*|\[.*)|{_NUMBER}""", LEFT_OUT, line)


def by_variant(reasons: Iterable[str]) -> dict[str, str]:
    """torch puts the variant's compile id before each guard, and its location after it."""
    parts = (reason.partition("  # ")[0].partition(": ") for reason in reasons)
    return {id: guard.strip()[:GUARD_CHARACTERS] for id, _, guard in parts}


def is_about_size(guard: str) -> bool:
    return text.SIZE_GUARD.search(guard) is not None


def change_of_type(guard: str) -> list[str]:
    """For an object deeper than the arguments. torch's own text leads with the type's address."""
    found = _TYPE_CHECK.match(guard)
    return [f"{found[1]} is no longer {found[2]}"] if found else []
