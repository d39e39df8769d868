"""The table of tenants, as the terminal, the page and the JSON give it, and the tenant behind a kind of wait."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_llm_inference.report.analysis import objectives
from otel_llm_inference.report.analysis.objectives import Goodput, Judgement
from otel_llm_inference.report.model import tenants
from otel_llm_inference.report.model.distribution import Distribution, from_samples
from otel_llm_inference.report.model.figures import latency
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.tenants import Tenant, Tenants, Usage
from otel_llm_inference.report.wording import counted, duration, figure, share, shortened

MIN_NAMED_SHARE = 0.25  # of a kind of wait
REST = "(the rest)"
_HEADINGS = "Requests", "Input tokens", "Output tokens", "Step time", "Block-seconds", "Delay suffered", "Delay caused"
_SHOWN = latency.KINDS["ttft"], latency.KINDS["tpot"]


class Row(NamedTuple):
    """One tenant's figures."""

    name: str | None  # none for all the rest
    usage: Usage
    traced: int
    latency: dict[latency.Kind, Distribution]  # of its traced requests that succeeded
    goodput: Goodput | None  # none without objectives, or if some of its requests were not traced


class Table(NamedTuple):
    """The rows as text, with a name and its cells in each."""

    headings: list[str]
    rows: list[tuple[str | None, list[str]]]
    notes: list[str]


def rows(recorded: Recorded, found: Tenants, judgement: Judgement, most: int) -> list[Row]:
    return [_row(recorded, found, each, judgement) for each in found.largest(most)]


def _row(recorded: Recorded, found: Tenants, tenant: Tenant, judgement: Judgement) -> Row:
    is_counted = found.is_exact or (recorded.census.is_all_traced and not recorded.may_be_sample)
    is_all_traced = is_counted and len(tenant.traced) >= tenant.usage.requests
    served, distributions = [each for each in tenant.traced if not each.outcome], {}
    for kind in latency.KINDS.values():
        values = map(kind.of_request, served) if kind.of_request else ()
        samples = sorted(each for each in values if each is not None)
        if distribution := from_samples(samples, "spans" if is_all_traced else "sampled spans"):
            distributions[kind] = distribution
    goodput = None
    if is_all_traced and tenant.traced and judgement.goodput and (rate := recorded.traffic.throughput):
        good = latency.count_within(served, objectives.strictest([each.objective for each in judgement.results]))
        goodput = Goodput(good / len(tenant.traced), good / rate.seconds, good / len(tenant.traced))
    return Row(tenant.name, tenant.usage, len(tenant.traced), distributions, goodput)


def table(recorded: Recorded, judgement: Judgement, most: int) -> Table | None:
    found = tenants.of(recorded)
    if not (listed := rows(recorded, found, judgement, most)):
        return None
    whole = tenants.added(each.usage for each in listed)
    headings = [*_HEADINGS, *(f"{kind.label} p95" for kind in _SHOWN), "Goodput"]
    cells = [[*_cells(each, whole, found.has_times)] for each in listed]
    kept = [at for at in range(len(headings)) if any(each[at] != "-" for each in cells)]
    return Table(
        [headings[at] for at in kept],
        [(row.name, [each[at] for at in kept]) for row, each in zip(listed, cells, strict=True)],
        [*_notes(found, listed, judgement)],
    )


def _cells(row: Row, whole: Usage, has_times: bool) -> Iterator[str]:
    def with_share(words: str, part: float, total: float) -> str:
        return f"{words} {share(part, total).replace('under ', '<'):>4}" if total else words

    usage = row.usage
    yield with_share(f"{usage.requests:,.0f}", usage.requests, whole.requests)
    yield f"{usage.input_tokens:,.0f}"
    yield f"{usage.output_tokens:,.0f}"
    yield with_share(figure(usage.step_seconds, "s"), usage.step_seconds, whole.step_seconds) if has_times else "-"
    yield f"{usage.block_seconds:,.0f}" if whole.block_seconds else "-"
    yield figure(usage.delay_suffered, "s")
    yield with_share(figure(usage.delay_caused, "s"), usage.delay_caused, whole.delay_caused) if has_times else "-"
    for kind in _SHOWN:
        yield "~" * found.is_rough + duration(found.percentile(95)) if (found := row.latency.get(kind)) else "-"
    yield f"{row.goodput.share:.1%}" if row.goodput else "-"


def _notes(found: Tenants, listed: Sequence[Row], judgement: Judgement) -> Iterator[str]:
    if listed[-1].name is None:
        smaller = sum(each.name is not None for each in found.all) - len(listed) + 1
        which = counted(smaller, "smaller tenant") if smaller else ""
        which = "smaller tenants" if found.source == "counters" and not found.is_exact else which
        yield f"The last row has {which and f'{which}, and any '}requests that named no tenant."
    if found.has_times:
        yield "Step time and the delays are estimated."
    if found.source == "sampled spans":
        yield "These are only the requests that were traced."
    elif not found.is_exact:
        why = (
            "Some events were lost"
            if found.source == "spans"
            else "Counters name only the largest tenants of the moment"
        )
        yield f"{why}, so a tenant's figures can be too low."
    if any(each.is_rough for row in listed for each in row.latency.values()):
        yield "~ is from the requests that were traced, which may be the slow ones."
    if judgement.goodput and not all(each.goodput for each in listed):
        yield "A tenant's goodput is known only if all of its requests were traced."


def behind(recorded: Recorded, kind: str) -> Iterator[str]:
    """A line of evidence, if one tenant among several caused much of the queueing, or of the interference."""
    found = tenants.of(recorded)
    named = [each for each in found.all if each.name is not None]
    if len(found.all) < 2 or not named or not found.has_kinds:
        return
    whole, worst = tenants.added(each.usage for each in found.all), max(named, key=lambda each: each.usage.caused(kind))
    waited = max(whole.caused(kind), recorded.traffic.waited(kind))  # some waits, as for a grammar, have no culprit
    if (caused := worst.usage.caused(kind)) >= waited * MIN_NAMED_SHARE > 0:
        bound = "at least " * (found.source == "counters" and not found.is_exact)
        sent = f"{bound}{share(worst.usage.requests, whole.requests)} of the requests"
        sent += " that were traced" * (found.source == "sampled spans")
        yield f"Tenant {shortened(worst.name or '')} caused {bound}{share(caused, waited)} of the {kind}, with {sent}."
