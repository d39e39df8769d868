"""Every request, as the page's script needs it to search, plot and explain."""

import heapq
from collections.abc import Sequence
from typing import Any

import msgspec

from otel_llm_inference.log import printable
from otel_llm_inference.report.analysis import explanation, remedies
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import COLUMNS, Request
from otel_llm_inference.schema import parts

MAX_REQUESTS = 200_000
_TEXTS = ("id", "response_id", "trace_id", "tenant", "outcome")
_NUMBERS = (
    *(column.field for column in COLUMNS),
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "recomputed_tokens",
)
_PLACE = {part: at for at, part in enumerate(parts.PARTS)}


def chosen(recorded: Recorded) -> list[Request]:
    """In order of arrival. Past the limit, those that failed and the slowest."""
    if len(recorded.requests) <= MAX_REQUESTS:
        return recorded.requests
    kept = heapq.nlargest(MAX_REQUESTS, recorded.requests, key=lambda each: (bool(each.outcome), each.seconds))
    return sorted(kept, key=lambda each: each.start)


def as_json(recorded: Recorded, requests: Sequence[Request]) -> str:
    """A list for each field. Times are seconds from the recording's first. It is safe inside a script element."""
    columns: dict[str, list[Any]] = {name: [_text(getattr(each, name)) for each in requests] for name in _TEXTS}
    columns |= {name: [_short(getattr(each, name)) for each in requests] for name in _NUMBERS}
    columns["start"] = [round((each.start - recorded.first_time) / 1e9, 4) for each in requests]
    columns["incomplete"] = [int(each.incomplete) for each in requests]
    columns["parts"] = [
        [it for part, seconds in each.parts.items() for it in (_PLACE[part], _short(seconds))] for each in requests
    ]
    columns["delayed_by"] = [
        [[_text(it.id), _text(it.tenant), it.part, _short(it.seconds)] for it in each.delayed_by] for each in requests
    ]
    columns["timeline"] = [
        [[name, _short(start), _short(seconds)] for name, start, seconds in explanation.timeline(each)]
        for each in requests
    ]
    fixed = [part for part in recorded.traffic.seconds_by_part if remedies.has_remedy(part)]
    data = {
        "origin": recorded.first_time / 1e9,
        "columns": columns,
        "parts": list(parts.PARTS.items()),
        "ownWork": parts.ON_ITS_TOKENS,
        "deeds": parts.DEEDS,
        "remedies": {part: remedies.remedy(recorded, part) for part in fixed},
    }
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")


def _text(value: str | None) -> str | None:
    return value and printable(value[:256])


def _short(value: float | None) -> float | None:
    return value * 1e5 // 1 / 1e5 if type(value) is float else value  # `round` is several times slower
