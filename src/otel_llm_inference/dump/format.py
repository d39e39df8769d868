"""The records of an input dump: one JSON object a line. docs/internals/dump-format.md describes each field."""

import json
from collections.abc import Callable
from typing import Any

NAME = "otel-llm-inference-input-dump"
VERSION = 1
MAX_STEP_TOKENS = 1 << 22

Record = dict[str, Any]
_Check = Callable[[Any], bool]


class BadRecord(ValueError):
    """The error for a record that does not follow the format."""


def _is(*types: type) -> _Check:
    return lambda value: type(value) in types


def _list_of(check: _Check) -> _Check:
    return lambda value: type(value) is list and all(map(check, value))


def _by_request(check: _Check) -> _Check:
    return lambda value: type(value) is dict and all(map(check, value.values()))


def _optional(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _integers(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) <= {int}


def _lengths(value: Any) -> bool:
    return _integers(value) and bool(value) and min(value) >= 0 and max(value) < 1 << 31


_text, _integer, _table = _is(str), _is(int), _is(dict)
_texts, _block_tables = _list_of(_text), _list_of(_integers)

# Other fields are passed over, so that a later release may add some within a version.
_FIELDS: dict[str, dict[str, _Check]] = {
    "header": {
        "version": _integer,
        "dump": _text,
        "file": _integer,
        "engine": _text,
        "engine_version": _text,
        "model": _text,
        "rank": _integer,
        "source": _text,
        "settings": _table,
        "unrecorded": _texts,
    },
    "request": {
        "id": _text,
        "trace_id": _optional(_text),
        "prompt": _optional(_integers),
        "sampling": _table,
        "extras": _optional(_table),
        "restated": _optional(_is(bool)),
        "output": _optional(_integers),
        "blocks": _optional(_block_tables),
    },
    "step": {
        "time": _is(int, float),
        "step": _integer,
        "role": _text,
        "requests": _optional(_texts),
        "prefix_lengths": _lengths,
        "input_lengths": lambda value: _lengths(value) and sum(value) <= MAX_STEP_TOKENS,
        "blocks": _optional(_by_request(_block_tables)),
        "new_blocks": _optional(_by_request(_block_tables)),
        "draft_tokens": _optional(_by_request(_integers)),
    },
    "output": {"step": _integer, "requests": _optional(_texts), "tokens": _list_of(_integers)},
    "end": {"id": _text, "reason": _text},
    "forward": {"time": _is(int, float), "step": _integer, "role": _text, "phase": _text, "tensors": _table},
    "failure": {"step": _integer, "error": _text, "message": _text},
    "gap": {"records": _integer, "cause": _text},
}


def encode(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":"), check_circular=False).encode() + b"\n"


def parse(line: bytes) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadRecord("it is not one whole JSON object") from error
    if type(record) is not dict or type(record.get("type")) is not str:
        raise BadRecord("it is not a record with a type")
    return record


def check(record: Record) -> Record:
    if record["type"] not in _FIELDS:
        raise BadRecord(f"{record['type']!r:.100} is not a type of record")
    for name, is_valid in _FIELDS[record["type"]].items():
        if not is_valid(record.get(name)):
            raise BadRecord(f"the {record['type']} record's {name} is missing or not valid")
    return record
