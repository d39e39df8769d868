"""Reads requests from Jaeger, by the API that its own pages use."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import requests

from otel_llm_inference.redaction import redacted_url
from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.load import otlp, trace_stores
from otel_llm_inference.report.load.decoding import Decoder
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import RESPONSE_PREFIXES
from otel_llm_inference.schema import attr, span

TIMEOUT_SECONDS = 20
MAX_TRACES = 1000
LONGEST_MS = 1 << 20
_Trace = dict[str, Any]
_TRACE_ID = re.compile(r"[0-9a-fA-F]{32}")


class Jaeger:
    """A client of one Jaeger's query API."""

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
                "traces", _Trace, {"service": service, "operation": span.REQUEST, "limit": str(MAX_TRACES), **query}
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


def _recorded(traces: list[_Trace]) -> Recorded:
    recorded = Recorded()
    try:
        Decoder(recorded).add(otlp.from_json(trace_stores.as_otlp({"data": traces}) or {}))
    except otlp.Malformed as error:
        raise CannotReport(f"Jaeger's answer cannot be read: {error}.") from None
    recorded.finish()
    return recorded
