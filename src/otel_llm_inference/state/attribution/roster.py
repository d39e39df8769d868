"""Which call and tenant each of an engine's requests belongs to, and when those can delay nobody any more."""

from collections.abc import Sequence

from otel_llm_inference.state.attribution.blame import Blame
from otel_llm_inference.state.requests.culprit import Call, Culprit, Tenant
from otel_llm_inference.state.requests.request import Request

MAX_IDLE_TENANTS = 32  # so that a tenant's charges add up across the gaps between its requests


def _call_key(request: Request) -> object:
    """Clients can repeat a response's id, and SGLang gives each input its own, so an HTTP call goes by its receipt."""
    if (received := request.received) is None:
        return None
    return received.arrival if "http" in received.preparation else (received.client_id or None)


class Roster:
    """The calls and tenants that can be charged. It retires each from the books when its time is over."""

    def __init__(self, blames: Sequence[Blame]) -> None:
        self._blames = blames
        self._calls: dict[object, Call] = {}
        self._tenants: dict[str, Tenant] = {}
        self._idle: dict[Tenant, None] = {}  # the longest idle first

    def enrol(self, request: Request) -> Culprit:
        call = self.join(_call_key(request), request.id, request.client_id, request.tenant)
        call.sequences += 1
        call.note_prompt(request.id, request.prompt_tokens)
        return Culprit(request.id, call)

    def join(self, key: object, id: str, response_id: str | None, tenant: str | None) -> Call:
        """The call with this key, which is new if the key is none. Each `join` needs its `leave`."""
        if (call := self._calls.get(key := key and (key, tenant))) is None:
            call = Call(id, response_id, self._tenant(tenant) if tenant else None)
            if key:
                self._calls[key], call.key = call, key
        call.live += 1
        return call

    def leave(self, call: Call, time: int) -> None:
        call.live -= 1
        if call.live:
            return
        call.until = time
        self._calls.pop(call.key, None)
        call.key = None
        for blame in self._blames:
            if call in blame.calls.charged:
                blame.calls.retire(call)
        if (tenant := call.tenant) is not None:
            tenant.live -= 1
            if not tenant.live:
                self._rest(tenant, time)

    def _tenant(self, name: str) -> Tenant:
        if (tenant := self._tenants.get(name)) is None:
            tenant = self._tenants[name] = Tenant(name)
        self._idle.pop(tenant, None)
        tenant.live += 1
        return tenant

    def _rest(self, tenant: Tenant, time: int) -> None:
        self._idle[tenant] = None
        if len(self._idle) > MAX_IDLE_TENANTS:
            oldest = next(iter(self._idle))
            del self._idle[oldest], self._tenants[oldest.name]
            oldest.until = time
            for blame in self._blames:
                if oldest in blame.tenants.charged:
                    blame.tenants.retire(oldest)
