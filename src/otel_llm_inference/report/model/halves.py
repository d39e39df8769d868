"""Joins the two halves of each request whose prefill and decode ran on different engines."""

from collections import Counter
from dataclasses import replace

from otel_llm_inference.report.model.requests import Phase, Request
from otel_llm_inference.schema.parts import TenantDelay, in_all

MAX_NAMED = 3


def joined(requests: list[Request]) -> list[Request]:
    """In order of arrival. A half whose other is not here stays as it is."""
    firsts = {each.id: each for each in requests if each.half == "prefill"}
    if not firsts:
        return requests
    pairs = {id(each): firsts[each.prefill_id] for each in requests if each.prefill_id in firsts and each.prefill_id}
    taken = set(map(id, pairs.values()))
    whole = (_whole(pairs[id(each)], each) if id(each) in pairs else each for each in requests if id(each) not in taken)
    return sorted(whole, key=lambda each: (each.start, each.id))


def _whole(first: Request, second: Request) -> Request:
    """The second cannot begin before the first has ended, whatever their hosts' clocks say."""
    shift = min(0, second.start - first.end)
    before = (second.start - first.start - shift) / 1e9
    parts: Counter[str] = Counter()
    for each in first.parts, second.parts, {"server": before - first.seconds}:  # the last is the proxy's
        parts.update(each)

    def total(field: str) -> float:
        return float((getattr(first, field) or 0) + (getattr(second, field) or 0))

    return replace(
        second,
        half="both",
        start=first.start + shift,
        seconds=before + second.seconds,
        time_to_first_token=second.time_to_first_token and before + second.time_to_first_token,
        cached_tokens=first.cached_tokens,
        tenant=second.tenant or first.tenant,
        incomplete=first.incomplete or second.incomplete,
        parts=dict(+parts) if first.parts and second.parts else {},
        delayed_by=tuple(sorted(first.delayed_by + second.delayed_by, key=in_all, reverse=True)[:MAX_NAMED]),
        delayed_by_tenants=_by_tenant(first.delayed_by_tenants + second.delayed_by_tenants),
        own_call_seconds=total("own_call_seconds"),
        lower_priority_seconds=total("lower_priority_seconds"),
        step_seconds=None if second.step_seconds is None else total("step_seconds"),
        caused_queueing=total("caused_queueing"),
        caused_interference=total("caused_interference"),
        phases=[
            *(Phase(each.start + shift, each.end + shift, each.name) for each in first.phases),
            Phase(first.end + shift, second.start, "proxy"),
            *second.phases,
        ],
        timeline_seconds=[before + each for each in second.timeline_seconds],
        queued_seconds=total("queued_seconds"),
        compile_wait_seconds=total("compile_wait_seconds"),
        lease=first.lease,
        prefill_half=first,
    )


def _by_tenant(delays: tuple[TenantDelay, ...]) -> tuple[TenantDelay, ...]:
    """A tenant that delayed both halves is named once."""
    found: dict[str, TenantDelay] = {}
    for each in sorted(delays, key=lambda each: -each.seconds):
        if (larger := found.setdefault(each.tenant, each)) is not each:
            seconds = larger.seconds + each.seconds * (each.part == larger.part)
            found[each.tenant] = larger._replace(seconds=seconds, other_seconds=in_all(larger) + in_all(each) - seconds)
    return tuple(sorted(found.values(), key=in_all, reverse=True)[:MAX_NAMED])
