"""Why one request took as long as it did."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import RESPONSE_PREFIXES, Request
from otel_llm_inference.report.wording import counted, duration, share, shortened, size, timestamp
from otel_llm_inference.schema import parts

FORMAT, VERSION = "otel-llm-inference.explanation", 1


def matching(recorded: Recorded, id: str) -> list[Request]:
    """The slowest first. A response or a trace can have several."""
    for prefix in RESPONSE_PREFIXES:
        named = (each for each in recorded.requests if prefix + id in _names(each))
        if found := [*named] or [each for each in recorded.requests if id.lower() in _names(each)]:
            return slowest(found, len(found))
    return []


def _names(request: Request) -> tuple[str | None, ...]:
    own = request.id, request.response_id, request.trace_id
    return (*own, *_names(request.prefill_half)) if request.prefill_half else own


def slowest(requests: Sequence[Request], count: int) -> list[Request]:
    return heapq.nlargest(count, requests, key=lambda each: each.seconds)


def as_json(requests: Sequence[Request]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "requests": [_as_json(each) for each in requests]}


def _as_json(request: Request) -> dict[str, Any]:
    return {
        "id": request.id,
        "response_id": request.response_id,
        "trace_id": request.trace_id,
        "tenant": request.tenant,
        "start": timestamp(request.start),
        "seconds": request.seconds,
        "parts": dict(parts.largest_first(request.parts)),
        "delayed_by": [each._asdict() for each in request.delayed_by],
        "timeline": [{"phase": name, "start": start, "seconds": seconds} for name, start, seconds in timeline(request)],
        "explanation": list(sentences(request)),
    }


def timeline(request: Request) -> Iterator[tuple[str, float, float]]:
    """Each phase's name, and its start and length in seconds."""
    phases = [(each.name, each.start, each.end) for each in request.phases]
    if phases and request.parts.get("server"):
        phases = [
            ("server", request.start, phases[0][1]),
            *phases,
            ("server", max(end for *_, end in phases), request.end),
        ]
    for name, start, end in phases:
        if name != "server" or end - start >= request.seconds * 1e6:
            yield name, (start - request.start) / 1e9, (end - start) / 1e9


def _halves(request: Request) -> Iterator[str]:
    if request.half == "prefill" and not request.was_unread:
        yield "This is its prefill half. Give the decode node's recording too for the rest."
    elif request.half == "decode":
        yield "This is its decode half. Give the prefill node's recording too for what came before."
    if request.prefill_half:
        yield f"Of its time in `server`, {duration(request.proxy_seconds)} was between the two nodes."
    if request.has_setback("failed_transfer"):
        again = counted(request.recomputed_tokens or 0, "token")
        yield f"Its KV did not arrive, so the decode node computed {again} again."
    if request.transferred_tokens:
        seconds = sum(each.end - each.start for each in request.phases if each.name == "transfer") / 1e9
        bytes = f" ({size(request.transferred_bytes)})" if request.transferred_bytes else ""
        tokens = counted(request.transferred_tokens, "token")
        yield f"The KV of {tokens}{bytes} came from the prefill node in {duration(seconds)}."
    if lease := request.lease:
        ending = ", until its lease ran out unread" * lease.has_expired
        node = "decode" if request.half == "decode" else "prefill"
        yield f"The {node} node kept {counted(lease.blocks, 'block')} for {duration(lease.seconds)} more{ending}."
    if request.was_read_late:
        yield "The decode node read them after that, when they could have been overwritten. Its output may be wrong."


def sentences(request: Request) -> Iterator[str]:
    if request.error_type == "unfinished":
        yield "It had not finished when the engine's process ended."
    elif request.error_type:
        yield f"It failed with {'HTTP ' * request.error_type.isdecimal()}{shortened(request.error_type)}."
    elif request.finish_reason == "abort":
        yield "It was aborted before it finished, as when a client disconnects."
    if not request.parts:
        if request.incomplete:
            yield "Some of its events were lost, so its time cannot be split."
        elif request.phases:
            yield "It was recorded by a release that did not split a request's time."
        else:
            yield "No scheduler in this recording had it, so its time cannot be split."
        return
    lost = [each for each in parts.largest_first(request.parts) if each[0] not in parts.ON_ITS_TOKENS]
    if lost and lost[0][1] >= request.seconds * parts.NOTABLE_SHARE:
        part, seconds = lost[0]
        where = "outside the two engines" if part == "server" and request.prefill_half else parts.PARTS[part]
        yield f"It spent {duration(seconds)}, {share(seconds, request.seconds)} of its time, {where}."
    else:
        part, seconds = parts.largest_first(request.parts)[0]
        yield f"It spent {share(seconds, request.seconds)} of its time {parts.PARTS[part]}."
    for delay in request.delayed_by:
        if delay.seconds >= request.seconds / 100:
            yield f"{delay.who} {delay.deed}, which cost it {duration(delay.seconds)}."
    if request.lag_before >= request.seconds * parts.NOTABLE_SHARE and request.lag_before > request.parts.get(
        "server", 0
    ):
        lag = duration(request.lag_before)
        yield f"The server was held up for {lag} before it read this request. Its client may have waited that too."
    yield from _halves(request)
    if request.preemptions:
        again = counted(request.recomputed_tokens or 0, "token")
        yield f"It was preempted {counted(request.preemptions, 'time')}, and computed {again} again."
