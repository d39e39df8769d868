"""Which of the page's requests an id means. Clients choose ids, so one id can be that of many requests."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from otel_llm_inference.report.analysis.finding import About
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.schema import attr

_MAX_CANDIDATES = 16  # that had one id at one time


class Links:
    """The row of a request, which is its place among those that the page has, in order of arrival."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self.engines = {key: at for at, key in enumerate(dict.fromkeys(each.engine for each in requests))}
        self._first: dict[str, int] = {}
        later: defaultdict[str, list[int]] = defaultdict(list)
        for row, request in enumerate(requests):
            if self._first.setdefault(request.id, row) != row:
                later[request.id].append(row)
            if request.prefill_half:
                self._first.setdefault(request.prefill_half.id, row)
        self._reused = {id: [self._first[id], *rows] for id, rows in later.items()}
        self._starts = {id: [requests[row].start for row in rows] for id, rows in self._reused.items()}
        self._latest_ends = {
            id: [*accumulate((requests[row].end for row in rows), max)] for id, rows in self._reused.items()
        }

    def beside(self, id: str, other: Request | Span) -> int | None:
        """The request that had this id during another request or a span. None if that leaves a doubt."""
        if id not in self._reused:
            # A culprit's blocks can outlast it. But a span at another time means an untraced request of that id.
            row = self._first.get(id)
            return row if row is None or isinstance(other, Request) else self._only([row], other)
        first, last = bisect_left(self._latest_ends[id], other.start), bisect_right(self._starts[id], other.end)
        return self._only(self._reused[id][first:last], other) if last - first <= _MAX_CANDIDATES else None

    def _only(self, rows: list[int], other: Request | Span) -> int | None:
        start, end, requests = other.start, other.end, self._requests
        found = [row for row in rows if (it := requests[row]) is not other and it.start <= end and it.end >= start]
        if len(found) > 1:
            found = [row for row in found if requests[row].engine == other.engine]
        return found[0] if len(found) == 1 else None

    def named_in(self, line: str) -> list[int]:
        """The requests that a line of a finding is known to be about, in its order."""
        found: list[int | None] = []
        for each in line.subjects if isinstance(line, About) else ():
            if isinstance(each, Span):
                ids = [each.attributes.text(attr.REQUEST_ID) or "", *each.attributes.texts(attr.REQUEST_IDS)]
                found += [self.beside(id, each) for id in ids]
            elif each.id in self._first:
                rows = self._reused.get(each.id) or [self._first[each.id]]
                found += [row for row in rows if self._requests[row] is each]
        return [row for row in found if row is not None]
