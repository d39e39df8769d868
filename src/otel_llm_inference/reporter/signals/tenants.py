"""Usage by tenant. The largest have series of their own, and memory does not grow with the rest."""

from collections.abc import Container, Iterator, Sequence
from operator import add

from otel_llm_inference import text
from otel_llm_inference.reporter.otel.metrics import Metrics, Reading, index_in
from otel_llm_inference.schema import attr, metric, parts
from otel_llm_inference.state.engine import Labels
from otel_llm_inference.state.requests.request import Request

MAX_NAMED = metric.MAX_NAMED_TENANTS
MAX_CANDIDATES = 2048
HALF_LIFE_NS = 300_000_000_000
_SERIES = (
    (metric.TENANT_REQUESTS, ()),
    (metric.TENANT_TOKENS, ((attr.TOKEN_TYPE, "input"),)),
    (metric.TENANT_TOKENS, ((attr.TOKEN_TYPE, "output"),)),
    (metric.TENANT_BLOCK_SECONDS, ()),
    (metric.TENANT_STEP_TIME, ()),
    (metric.TENANT_TIME_LOST, ()),
    *((metric.TENANT_TIME_CAUSED, ((attr.DELAY_KIND, kind),)) for kind in attr.DELAY_KINDS),
)
_NO_TIME = (0.0,) * 4


class _Ranking:
    """The tenants that have series, by recent weight.

    A newcomer must have twice that of the least, so that series do not come and go.
    """

    def __init__(self) -> None:
        self.named: dict[str, float] = {}
        self._candidates: dict[str, float] = {}
        self._halved = 0

    def add(self, tenant: str, weight: float, time: int) -> str | None:
        """Return the tenant whose place it takes, if any."""
        if halvings := (time - self._halved) // HALF_LIFE_NS:
            self._halved = time
            for weights in self.named, self._candidates:
                weights.update({name: each * 0.5 ** max(0, halvings) for name, each in weights.items()})
        if tenant in self.named or len(self.named) < MAX_NAMED:
            self.named[tenant] = self.named.get(tenant, 0) + weight
            return None
        weight += self._candidates.pop(tenant, 0)
        least = min(self.named, key=self.named.__getitem__)
        if weight > 2 * self.named[least]:
            self._candidates[least], self.named[tenant] = self.named.pop(least), weight
            return least
        self._candidates[tenant] = weight
        if len(self._candidates) > MAX_CANDIDATES:  # as Misra and Gries do, so that new ones can rise
            cut = sorted(self._candidates.values())[MAX_CANDIDATES // 2]
            self._candidates = {name: each - cut for name, each in self._candidates.items() if each > cut}
        return None


class Tenants:
    """Each engine's usage by tenant."""

    def __init__(self, metrics: Metrics) -> None:
        self._engines: dict[Labels, tuple[_Ranking, dict[str, Sequence[float]]]] = {}
        metrics.observe(self._observe)

    def closed(self, labels: Labels, request: Request, end: int) -> None:
        if request.tenant is None and labels not in self._engines:
            return
        times: Sequence[float] = _NO_TIME
        if account := request.whole_account:
            times = account.step_time / 1e9, parts.lost(account.parts) / 1e9, *(each / 1e9 for each in account.caused)
        was_run = request.first_step is not None and request.half != "decode"
        is_handed_on = request.half == "prefill" and request.reason != "abort" and not request.error_type
        usage = (
            int(not is_handed_on),
            (request.input_tokens or 0) * was_run,
            (request.output_tokens or 0) * (request.half != "prefill"),
            float(request.occupancy.block_seconds(end)),
            *times,
        )
        self._add(labels, request.tenant, usage, times[0] + times[2] + times[3], end)

    def rejected(self, labels: Labels, tenant: str | None, time: int) -> None:
        """Count a request that ended in the API server."""
        if tenant is not None or labels in self._engines:
            self._add(labels, tenant, (1, 0, 0, 0.0, *_NO_TIME), 0, time)

    def _add(self, labels: Labels, tenant: str | None, usage: Sequence[float], weight: float, time: int) -> None:
        """A request that names no tenant is under `other`, once any has named one."""
        if labels not in self._engines:
            self._engines[labels] = _Ranking(), {attr.OTHER: (0, 0, 0, 0.0, *_NO_TIME)}
        (ranking, totals), tenant = self._engines[labels], text.name(tenant or attr.OTHER)
        if tenant != attr.OTHER and (replaced := ranking.add(tenant, weight, time)):
            del totals[replaced]
        name = tenant if tenant in ranking.named else attr.OTHER
        totals[name] = tuple(map(add, totals[name], usage)) if name in totals else usage

    def drop(self, indexes: Container[int | None]) -> None:
        self._engines = {labels: each for labels, each in self._engines.items() if index_in(labels) not in indexes}

    def restart(self) -> None:
        self._engines.clear()

    def _observe(self) -> Iterator[Reading]:
        for labels, (_, totals) in self._engines.items():
            for tenant, usage in totals.items():
                for (counter, more), amount in zip(_SERIES, usage, strict=True):
                    yield counter, (*labels, (attr.TENANT, tenant), *more), amount
