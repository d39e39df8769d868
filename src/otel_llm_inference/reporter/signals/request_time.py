"""What a request's span says of where its time went, and of who took it."""

from otel_llm_inference import text
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.schema import attr, parts
from otel_llm_inference.state.requests.request import Request


def describe(request: Request, end: int) -> dict[str, AttributeValue | None]:
    if (account := request.whole_account) is None or not account.parts:
        return {}
    spent = {part: amount // 1000 / 1e6 for part, amount in account.parts.items() if amount >= 1000}
    delays = [
        parts.Delay(
            text.name(who.id), who.tenant and text.name(who.tenant), part, amount // 1000 / 1e6, who.rank, who.main_work
        )
        for who, part, amount in account.delayed_by()
    ]
    known: dict[str, AttributeValue | None] = {attr.TIME_IN[part]: seconds for part, seconds in spent.items()}
    known[attr.EXPLANATION] = parts.sentence((end - request.arrival) / 1e9, spent, delays) if spent else None
    if delays:
        ids, tenants, delayed_in, seconds, ranks, work = zip(*delays, strict=True)
        known |= {attr.DELAYED_BY_IDS: ids, attr.DELAYED_BY_PARTS: delayed_in, attr.DELAYED_BY_SECONDS: seconds}
        known[attr.DELAYED_BY_WORK] = work if {*work} != {"prefill"} else None
        known[attr.DELAYED_BY_TENANTS] = [each or "" for each in tenants] if any(tenants) else None
        if any(each is not None for each in ranks):
            known[attr.DELAYED_BY_RANKS] = [-1 if each is None else each for each in ranks]
    return known
