"""Who asked for the work that the running code is about to hand to an engine."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

from otel_llm_inference.capture import front_end
from otel_llm_inference.capture.front_end import session_of, tenant_of
from otel_llm_inference.capture.server.http import Exchange
from otel_llm_inference.journal.events import RequestReceived


class Caller(NamedTuple):
    """Who sent a request, and when."""

    client_id: str | None
    arrival: int
    trace_headers: Mapping[str, str] | None
    announced_as: str | None = None  # the id under which another process has recorded the request
    operation: str | None = None  # the scheduler cannot tell a chat from a completion
    exchange: Exchange | None = None

    def asks_for(self, engine: str, request: str) -> RequestReceived:
        event = RequestReceived(engine, request, self.client_id, self.arrival, self.trace_headers, self.operation)
        event.tenant, event.session = tenant_of(self.exchange), session_of(self.exchange)
        if self.exchange is not None:
            self.exchange.first_request = request
            event.preparation, event.lag_before = self.exchange.preparation, self.exchange.lag_before
        return event


from_server: ContextVar[Caller | None] = ContextVar("otel_llm_inference.transformers.caller", default=None)


def current() -> Caller:
    return from_server.get() or Caller(None, time.monotonic_ns(), front_end.caller_context(None))
