"""What each tenant used, suffered and caused: from spans if every request has one, and else from counters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import EngineKey, Point
from otel_llm_inference.schema import attr, metric, parts


class Usage(NamedTuple):
    """The sums of some requests' figures. Times are seconds."""

    requests: float = 0
    input_tokens: float = 0
    output_tokens: float = 0
    step_seconds: float = 0
    block_seconds: float = 0
    delay_suffered: float = 0
    caused_queueing: float = 0
    caused_interference: float = 0

    @property
    def delay_caused(self) -> float:
        return self.caused_queueing + self.caused_interference

    def caused(self, kind: str) -> float:
        return self.caused_queueing if kind == "queueing" else self.caused_interference


class Tenant(NamedTuple):
    """One tenant, or with no name all the rest: smaller tenants, and requests that named none."""

    name: str | None
    usage: Usage
    traced: Sequence[Request]


class Tenants(NamedTuple):
    """A run's tenants, by their step time and the delay that they caused. The one with no name is last."""

    all: Sequence[Tenant] = ()
    source: str = "spans"  # or counters, or sampled spans
    is_exact: bool = True  # else each named tenant's figures are lower bounds
    has_times: bool = True  # early releases recorded neither step time nor the delay caused on spans
    has_kinds: bool = True  # nor did their counters split that delay by its kind

    def largest(self, count: int) -> list[Tenant]:
        """So many, and then the rest as one."""
        named = [each for each in self.all[:count] if each.name is not None]
        rest = self.all[len(named) :]
        merged = Tenant(None, added(each.usage for each in rest), [it for each in rest for it in each.traced])
        return named + [merged] * bool(rest)


def added(usages: Iterable[Sequence[float]]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))


def of(recorded: Recorded) -> Tenants:
    traced: defaultdict[str | None, list[Request]] = defaultdict(list)
    for request in recorded.requests:
        traced[request.tenant].append(request)
    points = [point for counter in metric.BY_TENANT for point in recorded.totals.series(counter)]
    if not points and not any(traced):
        return Tenants()
    has_times = all(each.step_seconds is not None for each in recorded.requests if each.parts and each.phases)
    is_all_traced = recorded.census.is_all_traced and not recorded.may_be_sample
    is_whole = not any(each.incomplete for each in recorded.requests)
    if points and not (is_all_traced and has_times):
        is_current = any(each.metric == metric.TENANT_REQUESTS.name for each in points)
        is_exact = is_whole and _has_room(points) and (is_current or is_all_traced)
        return Tenants(
            _ranked(_counted(points, traced, recorded.request_count)), "counters", is_exact, True, is_current
        )
    found = (Tenant(name, added(map(_usage, requests)), requests) for name, requests in traced.items())
    return Tenants(_ranked(found), "spans" if is_all_traced else "sampled spans", is_all_traced and is_whole, has_times)


def _ranked(tenants: Iterable[Tenant]) -> list[Tenant]:
    def place(tenant: Tenant) -> tuple[bool, float, float, str]:
        usage = tenant.usage
        return tenant.name is None, -usage.step_seconds - usage.delay_caused, -usage.requests, tenant.name or ""

    return sorted(tenants, key=place)


def _usage(request: Request) -> Usage:
    """As the reporter counts it: a prompt that was never run is not counted, and a lone half has its own tokens."""
    was_run = request.half != "decode" and (request.outcome is None or request.admitted_at is not None)
    first_half = request.prefill_half
    return Usage(
        1,
        (request.input_tokens or 0) * was_run,
        (request.output_tokens or 0) * (request.half != "prefill"),
        request.step_seconds or 0,
        (request.block_seconds or 0) + ((first_half.block_seconds or 0) if first_half else 0),
        parts.lost(request.parts),
        request.caused_queueing,
        request.caused_interference,
    )


def _field(point: Point) -> str:
    text = point.attributes.text
    return {
        metric.TENANT_REQUESTS.name: "requests",
        metric.TENANT_TOKENS.name: "output_tokens" if text(attr.TOKEN_TYPE) == "output" else "input_tokens",
        metric.TENANT_STEP_TIME.name: "step_seconds",
        metric.TENANT_BLOCK_SECONDS.name: "block_seconds",
        metric.TENANT_TIME_LOST.name: "delay_suffered",
    }.get(point.metric, "caused_interference" if text(attr.DELAY_KIND) == "interference" else "caused_queueing")


def _counted(points: Iterable[Point], traced: dict[str | None, list[Request]], total: int) -> Iterator[Tenant]:
    """The requests that no tenant's counter has are the rest, since the counters begin at the first to name one."""
    sums: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for point in points:
        sums[point.attributes.text(attr.TENANT) or attr.OTHER][_field(point)] += point.value
    rest = Usage(**sums.pop(attr.OTHER, defaultdict(float)))
    for name, figures in sums.items():
        own = traced.get(name, [])
        figures["requests"] = max(figures["requests"], len(own))  # spans may be ahead of the last export
        total -= round(figures["requests"])
        if any(figures.values()):  # in a window, an idle tenant has series that did not grow
            yield Tenant(name, Usage(**figures), own)
    if total > 0 or rest.step_seconds:
        others = [each for name, requests in traced.items() if name not in sums for each in requests]
        yield Tenant(None, rest._replace(requests=max(total, len(others))), others)


def _has_room(points: Sequence[Point]) -> bool:
    """Whether every tenant had series of its own throughout."""
    names: defaultdict[EngineKey, set[str | None]] = defaultdict(set)
    for point in points:
        names[point.engine].add(point.attributes.text(attr.TENANT))
    return all(len(each - {attr.OTHER}) < metric.MAX_NAMED_TENANTS for each in names.values())
