"""Reads requests from Jaeger's `/api/v3`."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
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
# A search must name its period. It ends after now, since the engine's clock may be ahead of ours.
LOOK_BACK, LOOK_AHEAD = timedelta(hours=48), timedelta(hours=1)
_Reply = dict[str, Any]
_TRACE_ID = re.compile(r"[0-9a-fA-F]{32}")


class Jaeger:
    """A client of one Jaeger's query API."""

    def __init__(self, url: str) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.name = redacted_url(self._url)
        self._session = requests.Session()

    def find(self, id: str) -> Recorded:
        services = self._services()
        if _TRACE_ID.fullmatch(id) and (trace := self._ask(f"v3/traces/{id}", may_be_absent=True)):
            return _recorded([trace])
        # Before 2.19 this API ignores attributes, and so finds a request for an id that none has.
        nobody = json.dumps({attr.REQUEST_ID: uuid.uuid4().hex})
        takes_attributes = not any(self._search(services, 1, attributes=nobody))
        for tags in {attr.REQUEST_ID: id}, *({attr.RESPONSE_ID: prefix + id} for prefix in RESPONSE_PREFIXES):
            if takes_attributes:
                replies = [*self._search(services, MAX_TRACES, attributes=json.dumps(tags))]
            else:
                replies = [*self._search_older_api(services, json.dumps(tags))]
            if replies:
                return _recorded(replies)
        return _recorded([])

    def slowest(self, count: int) -> Recorded:
        """Jaeger gives the latest that match, so the least duration is lowered until there are enough."""
        services, least = self._services(), LONGEST_MS
        replies: list[_Reply] = []
        while least and len(_recorded(replies).requests) < count:
            least //= 2
            replies += self._search(services, MAX_TRACES, duration_min=f"{least}ms")
        return _recorded(replies)

    def _services(self) -> list[str]:
        try:
            return msgspec.convert(self._ask("v3/services").get("services") or [], list[str])
        except msgspec.ValidationError:
            raise self._not_jaeger() from None

    def _search(self, services: Iterable[str], most: int, **terms: str) -> Iterator[_Reply]:
        now = datetime.now(UTC)
        terms |= {"start_time_min": (now - LOOK_BACK).isoformat(), "start_time_max": (now + LOOK_AHEAD).isoformat()}
        terms |= {"operation_name": span.REQUEST, "search_depth": str(most), "num_traces": str(most)}
        for service in services:
            if reply := self._ask("v3/traces", _spelled(terms | {"service_name": service}), may_be_absent=True):
                yield reply

    def _search_older_api(self, services: Iterable[str], tags: str) -> Iterator[_Reply]:
        """Jaeger has this search up to 2.20."""
        query = {"operation": span.REQUEST, "limit": str(MAX_TRACES), "tags": tags}
        for service in services:
            if (reply := self._ask("traces", query | {"service": service})).get("data"):
                yield reply

    def _ask(self, path: str, query: dict[str, str] | None = None, may_be_absent: bool = False) -> _Reply:
        try:
            reply = self._session.get(f"{self._url}/api/{path}", params=query, timeout=TIMEOUT_SECONDS)
            if reply.status_code == 404 and may_be_absent:
                return {}
            if not reply.ok:
                advice = _complaint(reply) or "Give the address of Jaeger's pages"
                raise CannotReport(f"{self.name} answered HTTP {reply.status_code}. {advice}.")
            return msgspec.convert(reply.json(), _Reply)
        except (requests.JSONDecodeError, msgspec.ValidationError):
            raise self._not_jaeger() from None
        except requests.RequestException as error:
            raise CannotReport(f"{self.name} cannot be reached: {type(error).__name__}.") from None

    def _not_jaeger(self) -> CannotReport:
        return CannotReport(f"{self.name} does not answer as Jaeger does. Give the address of its pages.")


def _spelled(terms: dict[str, str]) -> dict[str, str]:
    """Earlier releases read only snake case, which later ones deprecate for camel case. Each ignores the other."""
    in_camel_case = {re.sub("_(.)", lambda found: found[1].upper(), name): value for name, value in terms.items()}
    return {f"query.{name}": value for name, value in (terms | in_camel_case).items()}


def _complaint(reply: requests.Response) -> str | None:
    """Jaeger's own words for a failure, such as that of its storage."""
    try:
        return f"It says {reply.json()['error']['message']!r:.300}"
    except (requests.JSONDecodeError, KeyError, TypeError):
        return None


def _recorded(replies: Iterable[_Reply]) -> Recorded:
    recorded = Recorded()
    decoder = Decoder(recorded)
    try:
        for reply in replies:
            decoder.add(otlp.from_json(trace_stores.as_otlp(reply) or {}))
    except otlp.Malformed as error:
        raise CannotReport(f"Jaeger's answer cannot be read: {error}.") from None
    recorded.finish()
    return recorded
