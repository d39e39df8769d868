"""Reads requests from Jaeger, by the API that its own pages use."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import requests

from otel_llm_inference.redaction import redacted_url
from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.explanation import RESPONSE_PREFIXES
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.telemetry import Attributes, Span
from otel_llm_inference.schema import attr, registry, span

TIMEOUT_SECONDS = 20
MOST_TRACES = 1000
LONGEST_MS = 1 << 20
_TRACE_ID = re.compile(r"[0-9a-fA-F]{32}")


class _Tag(msgspec.Struct):
    key: str
    value: Any = None


class _Reference(msgspec.Struct):
    kind: str = msgspec.field(name="refType")
    span_id: str = msgspec.field(name="spanID")


class _Span(msgspec.Struct):
    name: str = msgspec.field(name="operationName")
    trace_id: str = msgspec.field(name="traceID")
    span_id: str = msgspec.field(name="spanID")
    start: int = msgspec.field(name="startTime")  # in microseconds, as is the duration
    duration: int = 0
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None


class _Trace(msgspec.Struct):
    spans: list[_Span]


class Jaeger:
    def __init__(self, url: str) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.name = redacted_url(self._url)
        self._session = requests.Session()

    def find(self, id: str) -> Recorded:
        if _TRACE_ID.fullmatch(id) and (traces := self._ask(f"traces/{id}", _Trace, may_be_absent=True)):
            return _recorded(traces)
        services = self._ask("services", str)
        for tags in {attr.REQUEST_ID: id}, *({attr.RESPONSE_ID: prefix + id} for prefix in RESPONSE_PREFIXES):
            if traces := list(self._search(services, tags=json.dumps(tags))):
                return _recorded(traces)
        return _recorded([])

    def slowest(self, count: int) -> Recorded:
        """Jaeger gives the latest that match, so the least duration is lowered until there are enough."""
        services, least = self._ask("services", str), LONGEST_MS
        traces: list[_Trace] = []
        while least and len(_recorded(traces).requests) < count:
            least //= 2
            traces += self._search(services, minDuration=f"{least}ms")
        return _recorded(traces)

    def _search(self, services: Iterable[str], **query: str) -> Iterator[_Trace]:
        for service in services:
            yield from self._ask(
                "traces", _Trace, {"service": service, "operation": span.REQUEST, "limit": str(MOST_TRACES), **query}
            )

    def _ask(
        self, path: str, kind: type[Any], query: dict[str, str] | None = None, may_be_absent: bool = False
    ) -> list[Any]:
        try:
            reply = self._session.get(f"{self._url}/api/{path}", params=query, timeout=TIMEOUT_SECONDS)
            if reply.status_code == 404 and may_be_absent:
                return []
            if not reply.ok:
                raise CannotReport(
                    f"{self.name} answered HTTP {reply.status_code}. Give the address of Jaeger's pages."
                )
            return msgspec.convert(reply.json()["data"] or [], list[kind])  # type: ignore[valid-type]
        except (requests.JSONDecodeError, msgspec.ValidationError, KeyError, TypeError):
            raise CannotReport(f"{self.name} does not answer as Jaeger does. Give the address of its pages.") from None
        except requests.RequestException as error:
            raise CannotReport(f"{self.name} cannot be reached: {type(error).__name__}.") from None


def _recorded(traces: Iterable[_Trace]) -> Recorded:
    recorded = Recorded()
    for each in (each for trace in traces for each in trace.spans):
        parent = next((it.span_id for it in each.references or () if it.kind == "CHILD_OF"), "")
        known = Attributes({tag.key: _value(tag) for tag in each.tags or ()})
        times = each.start * 1000, (each.start + each.duration) * 1000
        recorded.add_span(Span(each.name, 0, each.trace_id.zfill(32), each.span_id, parent, *times, known))
    recorded.finish()
    return recorded


def _value(tag: _Tag) -> object:
    """Jaeger keeps an array as JSON text."""
    if tag.key not in registry.ATTRIBUTES or not registry.ATTRIBUTES[tag.key].type.endswith("[]"):
        return tag.value
    try:
        return tuple(json.loads(tag.value) if isinstance(tag.value, str) else tag.value)
    except (ValueError, TypeError):
        return None
