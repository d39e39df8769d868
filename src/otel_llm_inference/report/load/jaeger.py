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
from otel_llm_inference.report.model.figures.latency import Kind
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import RESPONSE_PREFIXES, Request
from otel_llm_inference.report.wording import duration
from otel_llm_inference.schema import attr, span

TIMEOUT_SECONDS = 20
MAX_TRACES = 1000
MAX_READ = 20_000  # traces, in a search for the worst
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

    def worst(self, count: int, kind: Kind) -> Recorded:
        """No latency exceeds its request's duration, so the search ends at requests shorter than the worst found.

        Jaeger gives only the latest that match, so a band that fills an answer is read again in halves.
        """
        services, read = self._services(), 0
        bands = [(LONGEST_MS, 0), *((LONGEST_MS >> at + 1, LONGEST_MS >> at) for at in range(LONGEST_MS.bit_length()))]
        replies: list[_Reply] = []
        worst: list[Request] = []
        while bands:
            least, most = bands.pop(0)
            terms = {"duration_min": f"{least}ms"} | ({"duration_max": f"{most}ms"} if most else {})
            band = [*self._search(services, MAX_TRACES, **terms)]
            found = [_recorded([reply]).requests for reply in band]
            traces = [len({each.trace_id for each in requests}) for requests in found]
            read, is_full = read + sum(traces), max(traces, default=0) >= MAX_TRACES
            if is_full and most - least > 1 and read < MAX_READ:
                bands[:0] = (middle := (least + most) // 2, most), (least, middle)
                continue
            replies += band
            if is_full or read >= MAX_READ:
                return _incomplete(_recorded(replies), (most if is_full else least) / 1000, kind)
            distinct = {(each.trace_id, each.id): each for requests in (worst, *found) for each in requests}
            worst = kind.slowest(distinct.values(), count)
            if len(worst) == count and (kind.endured(worst[-1]) or 0) >= least / 1000:
                break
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
            return msgspec.convert(json.loads(reply.text), _Reply)
        except (json.JSONDecodeError, msgspec.ValidationError):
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
        return f"It says {json.loads(reply.text)['error']['message']!r:.300}"
    except (json.JSONDecodeError, KeyError, TypeError):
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


def _incomplete(recorded: Recorded, seconds: float, kind: Kind) -> Recorded:
    which = f"requests shorter than {duration(seconds)}" if seconds else "long requests"
    recorded.warnings.append(f"Jaeger has too many {which} to read them all, and one may have a worse {kind.label}.")
    return recorded
