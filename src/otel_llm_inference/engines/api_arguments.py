"""Reads the arguments of the public API. Whatever a caller's object raises becomes a mistake that names it."""

import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from otel_llm_inference.log import logger, printable
from otel_llm_inference.patching.guard import describe

LARGEST = 2**63 - 1  # that OTLP can carry
MAX_TOKENS = 2**40  # far less, since they are summed
MAX_ITEMS = 2**22
BLOCK_NUMBER_BITS = 256  # they may be hashes

_T = TypeVar("_T")
_warned: set[tuple[str, str]] = set()
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


class Mistake(Exception):
    """The error for a bad argument of the public API."""

    def __init__(self, argument: str, message: str) -> None:
        super().__init__(message)
        self.argument = argument


class Pools(NamedTuple):
    """The KV cache sizes that an engine declares."""

    blocks: int
    block_size: int
    block_bytes: int
    host_blocks: int


def warn_once(call: str, mistake: Mistake) -> None:
    if (call, mistake.argument) not in _warned:
        _warned.add((call, mistake.argument))
        logger.warning("%s(): %s. Further mistakes of this kind are not logged.", call, printable(str(mistake)))


def or_else(fallback: _T, call: str, read: Callable[..., _T], *arguments: object) -> _T:
    """For an argument that the call can do without."""
    try:
        return read(*arguments)
    except Mistake as mistake:
        warn_once(call, mistake)
        return fallback


@contextmanager
def in_one_context(call: str) -> Iterator[None]:
    """A context variable cannot be reset from another thread or task. What follows must still be recorded."""
    try:
        yield
    except ValueError:
        warn_once(call, Mistake("context", "it must end in the thread or task that began it"))


def shown(value: object) -> str:
    try:
        return _brief.repr(value)
    except Exception:  # an int may have too many digits to print
        return f"this {type(value).__name__}"


def _kind_of(value: object) -> str:
    """A caller may have passed a prompt or its token ids by mistake, so only a value that is neither is shown."""
    is_harmless = value is None or (type(value) is int and not 0 <= value <= MAX_TOKENS)
    return shown(value) if is_harmless else f"this {type(value).__name__}"


def _read(argument: str, expected: str, convert: Callable[[Any], _T | None], value: object) -> _T:
    """`convert` refuses the value by returning none, or by raising."""
    cause = ""
    try:
        if (converted := convert(value)) is not None:
            return converted
    except Exception as error:
        cause = "" if value is None else f" ({describe(error)})"
    raise Mistake(argument, f"{argument} must be {expected}, not {_kind_of(value)}{cause}")


def text(argument: str, value: object) -> str:
    return _read(argument, "a string", lambda it: str.__str__(str(it)), value)


def flag(argument: str, value: object) -> bool:
    return _read(argument, "true or false", bool, value)


def request_id(argument: str, value: object) -> str:
    if type(value) is str:
        return value
    if issubclass(type(value), str):  # a subclass may hash and compare as it likes
        return str.__str__(value)
    raise Mistake(argument, f"a request's id in {argument} must be a string, not {_kind_of(value)}")


def count(argument: str, value: object, most: int = MAX_TOKENS) -> int:
    def convert(it: Any) -> int | None:
        return number if hasattr(it, "__index__") and 0 <= (number := int(it)) <= most else None

    return _read(argument, f"a whole number from 0 to {most}", convert, value)


def optional_count(call: str, argument: str, value: object, most: int = MAX_TOKENS) -> int | None:
    return None if value is None else or_else(None, call, count, argument, value, most)


def pools(blocks: object, block_size: object, block_bytes: object, host_blocks: object) -> Pools:
    device, host = count("blocks", blocks, LARGEST), count("host_blocks", host_blocks, LARGEST)
    size = count("block_bytes", block_bytes, LARGEST // max(device, host, 1))
    return Pools(device, count("block_size", block_size), size, host)


def _items(values: Iterable[_T]) -> list[_T]:
    items = list(islice(values, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise ValueError(f"more than {MAX_ITEMS} items")
    return items


def block_numbers(argument: str, value: object) -> list[int]:
    def convert(it: Any) -> list[int] | None:
        numbers = list(map(operator.index, _items(it.tolist() if hasattr(it, "tolist") else it)))
        return numbers if max(map(int.bit_length, numbers), default=0) <= BLOCK_NUMBER_BITS else None

    return _read(argument, f"whole numbers of at most {BLOCK_NUMBER_BITS} bits", convert, value)


def step_requests(argument: str, value: object) -> list[str]:
    """Those that can be read: one request's mistake must not cost the others their step."""

    def convert(it: Any) -> list[Any] | None:
        return None if isinstance(it, str | bytes) else _items(it)

    given: list[Any] = or_else([], "step", _read, argument, "a collection of requests' ids", convert, value)
    ids = (id if type(id) is str else or_else(None, "step", request_id, argument, id) for id in given)
    return [id for id in ids if id is not None]


def step_tokens(argument: str, value: object) -> dict[str, int]:
    def convert(it: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return [(id, tokens) for id, tokens in _items(it.items())]

    given: list[Any] = or_else([], "step", _read, argument, "a mapping from requests' ids to tokens", convert, value)
    counts = {}
    for id, tokens in given:
        try:
            counts[request_id(argument, id)] = count(argument, tokens)
        except Mistake as mistake:
            warn_once("step", mistake)
    return counts
