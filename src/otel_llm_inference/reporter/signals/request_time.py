"""What a request's span says of where its time went, and of who took it."""

from collections.abc import Sequence

from msgspec.structs import astuple

from otel_llm_inference import text
from otel_llm_inference.journal.events import AttributeValue, ThreadWait
from otel_llm_inference.schema import attr, parts
from otel_llm_inference.state.requests.account import MIN_DELAY_NS, Account, Cost
from otel_llm_inference.state.requests.culprit import Call
from otel_llm_inference.state.requests.request import Request


def describe(request: Request, end: int, is_exported: bool) -> dict[str, AttributeValue | None]:
    """Only a trace needs the explanation in words, since `explain` writes its own."""
    if (account := request.whole_account) is None or not account.parts:
        return {}
    spent = {part: amount // 1000 / 1e6 for part, amount in account.parts.items() if amount >= 1000}
    causes = _causes(account)
    if request.reply is not None and request.reply.thread_waits:
        delays = *causes.calls, *_thread_holders(request.reply.thread_waits)
        causes = causes._replace(calls=sorted(delays, key=parts.in_all, reverse=True))
    if is_exported and request.received is not None:
        activities = {name: _seconds(amount) for name, amount in request.received.preparation.items()}
        causes = causes._replace(preparation=parts.main_preparation(activities, spent))
    known: dict[str, AttributeValue | None] = {attr.TIME_IN[part]: seconds for part, seconds in spent.items()}
    if spent and is_exported:
        known[attr.EXPLANATION] = parts.sentence((end - request.arrival) / 1e9, spent, causes)
    known[attr.STEP_SECONDS] = _seconds(account.step_time)
    for key, amount in zip(attr.CAUSED.values(), account.caused, strict=True):
        known[key] = _seconds(amount) or None
    known[attr.OWN_CALL_SECONDS], known[attr.LOWER_PRIORITY_SECONDS] = (
        causes.own_call or None,
        causes.lower_priority or None,
    )
    if causes.calls:
        known |= _describe_calls(causes.calls)
    if causes.tenants:
        names, delayed_in, seconds, elsewhere = zip(*causes.tenants, strict=True)
        known |= {attr.BY_TENANT_NAMES: names, attr.BY_TENANT_PARTS: delayed_in, attr.BY_TENANT_SECONDS: seconds}
        known[attr.BY_TENANT_OTHER_SECONDS] = elsewhere if any(elsewhere) else None
    return known


def parts_at_server(seconds: float, waits: Sequence[ThreadWait]) -> dict[str, float]:
    """Those of a request that never reached an engine."""
    spent = {each.part: _seconds(each.nanoseconds) for each in waits}
    return {"server": max(0.0, seconds - sum(spent.values())), **spent}


def describe_at_server(seconds: float, waits: Sequence[ThreadWait]) -> dict[str, AttributeValue]:
    spent = parts_at_server(seconds, waits)
    known: dict[str, AttributeValue | None] = {attr.TIME_IN[part]: amount for part, amount in spent.items()}
    if delays := _thread_holders(waits):
        known |= _describe_calls(delays) | {attr.EXPLANATION: parts.sentence(seconds, spent, parts.Causes(delays))}
    return {key: value for key, value in known.items() if value is not None}


def _thread_holders(waits: Sequence[ThreadWait]) -> list[parts.Delay]:
    return [
        parts.Delay(text.name(id), tenant and text.name(tenant), wait.part, _seconds(share))
        for wait in waits
        for id, tenant, share in wait.holders
        if share >= MIN_DELAY_NS
    ]


def _seconds(nanoseconds: float) -> float:
    return nanoseconds // 1000 / 1e6


def _causes(account: Account) -> parts.Causes:
    return parts.Causes(
        [_delay(call, cost) for call, cost in account.delayed_by],
        [
            parts.TenantDelay(text.name(name), cost.part, _seconds(cost.nanoseconds), _seconds(cost.elsewhere))
            for name, cost in account.delayed_by_tenants
        ],
        _seconds(account.own_call) if account.own_call >= MIN_DELAY_NS else 0,
        _seconds(account.lower_priority) if account.lower_priority >= MIN_DELAY_NS else 0,
    )


def _delay(call: Call, cost: Cost) -> parts.Delay:
    return parts.Delay(
        text.name(call.id),
        text.name(call.tenant.name) if call.tenant else None,
        cost.part,
        _seconds(cost.nanoseconds),
        call.rank,
        call.main_work,
        _seconds(cost.elsewhere),
        call.sequences or 1,
        text.name(call.response_id) if call.sequences > 1 and call.response_id else None,
    )


def _describe_calls(delays: Sequence[parts.Delay]) -> dict[str, AttributeValue | None]:
    columns = zip(*map(astuple, delays), strict=True)
    ids, tenants, delayed_in, seconds, ranks, work, elsewhere, sequences, responses = columns
    known: dict[str, AttributeValue | None] = {
        attr.DELAYED_BY_IDS: ids,
        attr.DELAYED_BY_PARTS: delayed_in,
        attr.DELAYED_BY_SECONDS: seconds,
        attr.DELAYED_BY_OTHER_SECONDS: elsewhere if any(elsewhere) else None,
        attr.DELAYED_BY_WORK: work if {*work} != {"prefill"} else None,
        attr.DELAYED_BY_TENANTS: [each or "" for each in tenants] if any(tenants) else None,
    }
    if max(sequences) > 1:
        known |= {attr.DELAYED_BY_SEQUENCES: sequences, attr.DELAYED_BY_RESPONSES: [each or "" for each in responses]}
    if any(each is not None for each in ranks):
        known[attr.DELAYED_BY_RANKS] = [-1 if each is None else each for each in ranks]
    return known
