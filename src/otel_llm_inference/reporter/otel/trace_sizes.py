"""How many spans we have added to each caller's trace. Jaeger will not open one of tens of thousands."""

from collections import OrderedDict

USUAL_SPANS = 4  # a request, and its queue, prefill and decode
FULL_SPANS = 5_000  # then no request joins
MAX_SPANS = 10_000  # those that had joined may have many more than is usual
_RECENT_TRACES = 8_192


class TraceSizes:
    def __init__(self) -> None:
        self._spans: OrderedDict[int, int] = OrderedDict()

    def admits_request(self, trace_id: int) -> bool:
        return self._add(trace_id, USUAL_SPANS, FULL_SPANS)

    def has_room_for(self, trace_id: int, spans: int) -> bool:
        """For a request that was admitted, now that its spans are counted."""
        return spans <= USUAL_SPANS or self._add(trace_id, spans - USUAL_SPANS, MAX_SPANS)

    def _add(self, trace_id: int, spans: int, limit: int) -> bool:
        before = self._spans.pop(trace_id, 0)
        self._spans[trace_id] = before + spans if (fits := before + spans <= limit) else before
        if len(self._spans) > _RECENT_TRACES:
            self._spans.popitem(last=False)
        return fits
