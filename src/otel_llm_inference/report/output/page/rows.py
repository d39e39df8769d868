"""Every request, as the page's script needs it to search, plot and explain."""

import heapq
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from otel_llm_inference.log import printable
from otel_llm_inference.report.analysis import explanation
from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import COLUMNS, Request
from otel_llm_inference.schema import parts

MAX_REQUESTS = 200_000
_TEXTS = ("id", "response_id", "trace_id", "tenant", "outcome")
_NUMBERS = tuple(column.field for column in COLUMNS)
_PLACE = {part: at for at, part in enumerate(parts.PARTS)}


class _Phrases(dict[str, int]):
    """A number for each distinct text. Most are shared by many requests, so the page holds each only once."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def chosen(recorded: Recorded) -> list[Request]:
    """In order of arrival. Past the limit, those that failed and the slowest."""
    if len(recorded.requests) <= MAX_REQUESTS:
        return recorded.requests
    kept = heapq.nlargest(MAX_REQUESTS, recorded.requests, key=lambda each: (bool(each.outcome), each.seconds))
    return sorted(kept, key=lambda each: each.start)


def as_json(advisor: Advisor, requests: Sequence[Request]) -> str:
    """A list for each field. Times are seconds from the recording's first. It is safe inside a script element."""
    recorded = advisor.recorded
    columns: dict[str, list[Any]] = {name: [_text(getattr(each, name)) for each in requests] for name in _TEXTS}
    columns |= {name: _shortened(map(attrgetter(name), requests)) for name in _NUMBERS}
    columns["start"] = [round((each.start - recorded.first_time) / 1e9, 4) for each in requests]
    columns["incomplete"] = [int(each.incomplete) for each in requests]
    columns["parts"] = [
        [it for part, seconds in each.parts.items() for it in (_PLACE[part], seconds * 1e5 // 1 / 1e5)]
        for each in requests
    ]
    columns["timeline"] = [
        [
            [name, start * 1e5 // 1 / 1e5, seconds * 1e5 // 1 / 1e5]
            for name, start, seconds in explanation.timeline(each)
        ]
        for each in requests
    ]
    phrases = _Phrases()
    columns |= _explanations(advisor, requests, phrases)
    data = {
        "origin": recorded.first_time / 1e9,
        "columns": columns,
        "parts": list(parts.PARTS.items()),
        "phrases": [*map(printable, phrases)],
    }
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")


def _explanations(advisor: Advisor, requests: Sequence[Request], phrases: _Phrases) -> dict[str, list[Any]]:
    """A sentence that begins with another request is a pair: that one's row, or else its id, and the rest."""
    explainer, rows = explanation.Explainer(advisor), {each.id: at for at, each in enumerate(requests)}
    rows = {each.response_id: at for at, each in enumerate(requests) if each.response_id} | rows
    return {
        "took": [phrases[explanation.took(each)] for each in requests],
        "facts": [[phrases[fact] for fact in explanation.facts(each)] for each in requests],
        "why": [
            [
                (rows[culprit] if culprit in rows else _text(culprit), phrases[words]) if culprit else phrases[words]
                for words, culprit in explainer.why(each)
            ]
            for each in requests
        ],
        "advice": [(advice := explainer.advice(each)) and phrases[advice] for each in requests],
    }


def _text(value: str | None) -> str | None:
    return value and printable(value[:256])


def _shortened(values: Iterable[float | None]) -> list[float | None]:
    """Cut to five decimals. Here and above, `round` or a call for each value would be several times slower."""
    return [each * 1e5 // 1 / 1e5 if type(each) is float else each for each in values]
