"""Every request, as the page's script needs it to search, plot and explain."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from otel_llm_inference.log import printable
from otel_llm_inference.report.analysis import explanation
from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import COLUMNS, RESPONSE_PREFIXES, Request
from otel_llm_inference.report.output.page.links import Links
from otel_llm_inference.schema import parts

MAX_REQUESTS = 200_000
_AT_ONCE = 500  # requests
_Column = Callable[[Sequence[Request]], list[Any]]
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


def as_json(advisor: Advisor, requests: Sequence[Request], links: Links) -> Iterator[str]:
    """A list for each field. Times are seconds from the recording's first. It is safe inside a script element.

    It comes in pieces, since all of it as Python's lists would take as much memory as the requests.
    """
    origin, phrases = advisor.recorded.first_time, _Phrases()
    columns = _figures(origin) | _explanations(advisor, requests, links, phrases)
    if len(engines := links.engines) > 1:
        columns["engine"] = lambda some: [engines[each.engine] for each in some]
    yield f'{{"origin":{_json(origin / 1e9)},"response_prefixes":{_json(RESPONSE_PREFIXES)},"columns":{{'
    for place, (name, column) in enumerate(columns.items()):
        yield f'{"," * bool(place)}"{name}":['
        for at in range(0, len(requests), _AT_ONCE):
            yield "," * bool(at) + _json(column(requests[at : at + _AT_ONCE]))[1:-1]
        yield "]"
    yield f'}},"parts":{_json([*_PLACE])},"max_phases":{explanation.MAX_PHASES},'
    yield f'"phrases":{_json([*map(printable, phrases)])}}}'


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def _figures(origin: int) -> dict[str, _Column]:
    return {
        **{name: partial(_texts, name) for name in _TEXTS},
        **{name: partial(_shortened, name) for name in _NUMBERS},
        "start": lambda some: [round((each.start - origin) / 1e9, 4) for each in some],
        "incomplete": lambda some: [int(each.incomplete) for each in some],
        "timeline": lambda some: [
            [
                (name, start * 1e5 // 1.0 / 1e5, seconds * 1e5 // 1.0 / 1e5)
                for name, start, seconds in explanation.timeline(each)
            ]
            for each in some
        ],
    }


def _explanations(advisor: Advisor, requests: Sequence[Request], links: Links, phrases: _Phrases) -> dict[str, _Column]:
    """A sentence that begins with another request is a pair: that one's row, or else its id, and the rest."""
    explainer = explanation.Explainer(advisor)

    def who(culprit: str, victim: Request) -> int | str:
        row = links.beside(culprit, victim)
        return row if row is not None and requests[row].id == culprit else _text(culprit)

    return {
        "took": lambda some: [phrases[explanation.took(each)] for each in some],
        "facts": lambda some: [[*map(phrases.__getitem__, explanation.facts(each))] for each in some],
        "parts": lambda some: [
            [
                it
                for part, seconds, words in explanation.time_by_part(each)
                for it in (_PLACE[part], phrases[words], seconds * 1e5 // 1.0 / 1e5)
            ]
            for each in some
        ],
        "estimated": lambda some: [phrases[explanation.estimated(each)] for each in some],
        "why": lambda some: [
            [
                (who(culprit, each), phrases[words]) if culprit else phrases[words]
                for words, culprit in explainer.why(each)
            ]
            for each in some
        ],
        "advice": lambda some: [(advice := explainer.advice(each)) and phrases[advice] for each in some],
    }


def _text(value: str) -> str:
    return printable(value[:256])


def _texts(field: str, requests: Sequence[Request]) -> list[str | None]:
    return [each and _text(each) for each in map(attrgetter(field), requests)]


def _shortened(field: str, requests: Sequence[Request]) -> list[float | None]:
    """Cut to five decimals. Here and above, `round` or a call for each value would be several times slower."""
    return [each * 1e5 // 1.0 / 1e5 if type(each) is float else each for each in map(attrgetter(field), requests)]
