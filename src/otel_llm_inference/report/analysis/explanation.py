"""Why one request took as long as it did, and what would help. The terminal, its JSON and the page render this."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate

from otel_llm_inference.report.analysis import cache_misses, remedies
from otel_llm_inference.report.analysis.advisor import UNTESTED, Advisor
from otel_llm_inference.report.analysis.findings import (
    failures,
    frozen_server,
    late_compiles,
    outputs,
    prefixes,
    slowdowns,
    speculation,
    waste,
)
from otel_llm_inference.report.analysis.findings.capacity import NOTICEABLE_SECONDS
from otel_llm_inference.report.analysis.tuning.workload import LIMITS, queued_at_limits
from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import RESPONSE_PREFIXES, Request
from otel_llm_inference.report.model.telemetry import EngineKey, Span
from otel_llm_inference.report.wording import counted, duration, listed, shortened, size
from otel_llm_inference.schema import attr, parts, priorities, span
from otel_llm_inference.schema.parts import Sentence

MIN_ADVISED_SHARE = 0.25  # of a request's time, lost in one part
MIN_SHOWN_SHARE = 0.005  # of a request's time, for a part to be listed
MAX_PHASES = 16  # of a timeline that are shown
_WHOLE = 0.9  # of a wait, for one incident to pass for all of it
_ESTIMATES = {
    **dict.fromkeys(("queue.kv_blocks", "queue.batch_slots", "queue.token_budget"), "the reason that it queued"),
    "interference": "the interference",
    "preempted": "the time to recompute",
    "slowdown": "the slowdown",
}
_PLACES_OF_JOINED = parts.PARTS | {"server": "outside the two engines"}


def matching(recorded: Recorded, id: str) -> list[Request]:
    """The slowest first. A response or a trace can have several."""
    for prefix in RESPONSE_PREFIXES:
        named = (each for each in recorded.requests if prefix + id in _names(each))
        if found := [*named] or [each for each in recorded.requests if id.lower() in _names(each)]:
            return sorted(found, key=lambda each: -each.seconds)
    # One that the server refused goes by its X-Request-Id, though those who waited behind it name its response.
    return [each for each in recorded.requests if not each.phases and id in [it + each.id for it in RESPONSE_PREFIXES]]


def _names(request: Request) -> tuple[str | None, ...]:
    own = request.id, request.response_id, request.trace_id
    return (*own, *_names(request.prefill_half)) if request.prefill_half else own


def timeline(request: Request) -> Iterator[tuple[str, float, float]]:
    """Each phase's name, and its start and length in seconds."""
    phases = [(each.name, each.start, each.end) for each in request.phases]
    if phases and any(map(request.parts.get, parts.IN_SERVER)):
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
        yield f"Of its time outside the engines, {duration(request.proxy_seconds)} was between the two nodes."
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


def took(request: Request) -> str:
    """The heading, after the request's id."""
    return f"took {duration(request.seconds)}"


def facts(request: Request) -> Iterator[str]:
    if request.tenant:
        yield f"tenant {request.tenant}"
    if request.session:
        yield f"session {request.session}"
    if request.priority is not None:
        yield f"priority {request.priority}"
    if request.input_tokens is not None:
        cached = f" ({request.cached_tokens:,} cached)" if request.cached_tokens else ""
        yield counted(request.input_tokens, "prompt token") + cached
    if request.output_tokens is not None:
        yield counted(request.output_tokens, "output token")
    if request.time_to_first_token is not None:
        yield f"TTFT {duration(request.time_to_first_token)}"


def _places(request: Request) -> dict[str, str]:
    return _PLACES_OF_JOINED if request.prefill_half else parts.PARTS


def time_by_part(request: Request) -> list[tuple[str, float, str]]:
    """Each part that is worth showing, with its seconds and its words. Whoever shows them puts the largest first."""
    least, places = request.seconds * MIN_SHOWN_SHARE, _places(request)
    return [
        (part, seconds, parts.place(part, request.delayed_by, places) if part == "interference" else places[part])
        for part, seconds in request.parts.items()
        if seconds >= least
    ]


def estimated(request: Request) -> str:
    """What its explanation gives that no clock measured. It is empty if there is nothing of the kind."""
    least = request.seconds * MIN_SHOWN_SHARE
    shown = [_ESTIMATES[part] for part, seconds in request.parts.items() if seconds >= least and part in _ESTIMATES]
    least = request.seconds * parts.MIN_BLAMED_SHARE
    delays: tuple[parts.Delay | parts.TenantDelay, ...] = request.delayed_by + request.delayed_by_tenants
    for delay in delays:
        if parts.in_all(delay) >= least > 0:
            return _listed_once(*shown, "the time that each other request cost it")
    return _listed_once(*shown)


@cache
def _listed_once(*estimates: str) -> str:
    """The page asks this for every request, and there are few answers."""
    return listed(dict.fromkeys(estimates))


def _limit_behind_ttft(request: Request) -> str | None:
    """The limit at which it queued longest, if the queue made its first token late. A long answer hides that wait."""
    if not (ttft := request.time_to_first_token):
        return None
    least = max(NOTICEABLE_SECONDS, ttft / 2)
    if (request.queued_seconds or 0) < least or queued_at_limits(request) < least:
        return None
    return max(LIMITS, key=lambda part: request.parts.get(part, 0))


def _late_start(request: Request) -> Iterator[str]:
    """It is left out where the sentence on the request's largest loss names that wait."""
    if limit := _limit_behind_ttft(request):
        part, seconds = parts.largest_loss(request.parts)
        if part != limit or seconds < request.seconds * parts.NOTABLE_SHARE:
            yield f"Most of its TTFT went to the queue, where it was mainly {_places(request)[limit]}."


def _ending(request: Request) -> str:
    if request.error_type == "unfinished":
        return "It had not finished when the engine's process ended."
    if request.error_type:
        return f"It failed with {'HTTP ' * request.error_type.isdecimal()}{shortened(request.error_type)}."
    return "It was aborted before it finished, as when a client disconnects."


def _why_unsplit(request: Request) -> str:
    if request.incomplete:
        return "Some of its events were lost, so its time cannot be split."
    if request.phases:
        return "It was recorded by a release that did not split a request's time."
    return "No scheduler in this recording had it, so its time cannot be split."


def _setbacks(request: Request) -> Iterator[str]:
    lag = request.lag_before
    if lag >= request.seconds * parts.NOTABLE_SHARE and lag > request.parts.get("server", 0):
        yield (
            f"The server was held up for {duration(lag)} before it read this request. "
            "Its client may have waited that too."
        )
    if request.half or request.lease or request.transferred_tokens:
        yield from _halves(request)
    if request.preemptions:
        again = counted(request.recomputed_tokens or 0, "token")
        times = "once" if request.preemptions == 1 else f"{request.preemptions:,} times"
        yield f"It was preempted {times}, and computed {again} again."


def _overlap(found: Span, request: Request) -> float:
    return (min(found.end, request.end) - max(found.start, request.start)) / 1e9


class _Timeline:
    """Spans of one kind, indexed by engine and time, since the page looks them up for every request."""

    def __init__(self, in_order_of_start: Iterable[Span]) -> None:
        by_engine: defaultdict[EngineKey, list[Span]] = defaultdict(list)
        for each in in_order_of_start:
            by_engine[each.engine].append(each)
        self._engines = {
            engine: (spans, [each.start for each in spans], [*accumulate((each.end for each in spans), max)])
            for engine, spans in by_engine.items()
        }

    def during(self, request: Request) -> list[Span]:
        if request.engine not in self._engines:
            return []
        spans, starts, latest_ends = self._engines[request.engine]
        return spans[bisect_right(latest_ends, request.start) : bisect_left(starts, request.end)]

    def longest_during(self, request: Request, seconds: float) -> Span | None:
        """The span that overlaps the request most, if that is at least a tenth of these seconds."""
        found = max(self.during(request), key=lambda each: _overlap(each, request), default=None)
        return found if found and _overlap(found, request) >= seconds / 10 > 0 else None


class Explainer:
    """The author of the explanation and the advice for each request of one recording."""

    def __init__(self, advisor: Advisor) -> None:
        self._advisor, recorded = advisor, advisor.recorded
        own = [*filter(slowdowns.has_own_cause, recorded.spans(span.SLOWDOWN))]
        self._engine_slowdowns = _Timeline(each for each in own if each.attributes.integer(attr.SLOWDOWN_STEPS))
        self._server_slowdowns = _Timeline(each for each in own if not each.attributes.integer(attr.SLOWDOWN_STEPS))
        self._server_stalls = _Timeline(filter(frozen_server.is_servers, recorded.stalls))
        self._compiles = _Timeline(recorded.compiles)
        self._crashes = {each.engine: each for each in recorded.spans(span.CRASH)}
        self._for_compiles: dict[tuple[int, int], str | None] = {}  # by the ids of the first and the last
        self._speculation = speculation.OfRequests(recorded)
        self._has_priorities = priorities.order(recorded.settings) is not None
        self._ignores_priorities = recorded.settings.get("policy") == "fcfs"

    @property
    def recorded(self) -> Recorded:
        return self._advisor.recorded

    def why(self, request: Request) -> list[Sentence]:
        """How it ended, what its span says of its time, and then what the rest of the recording adds."""
        said = [Sentence(_ending(request))] if request.error_type or request.finish_reason == "abort" else []
        if self._was_lost_in_crash(request):
            said.append(Sentence("The engine crashed while it had this request."))
        said += map(Sentence, outputs.sentences(self.recorded, request))
        if request.parts:
            said += parts.sentences(request.seconds, request.parts, request.causes, _places(request))
            said += map(Sentence, _late_start(request))
            said += map(Sentence, _setbacks(request))
        else:
            said.append(Sentence(_why_unsplit(request)))
        said += map(Sentence, self._speculation.sentences(request))
        said += map(Sentence, cache_misses.sentences(request))
        said += map(Sentence, self._incidents(request))
        said += (Sentence(words) for words, _ in waste.suffered_by(self.recorded, request))
        return said

    def advice(self, request: Request) -> str | None:
        """Waste is in every step, so its fix helps whatever else the request lost time to."""
        for_waste = (fix + UNTESTED for _, fix in waste.suffered_by(self.recorded, request) if fix)
        return " ".join(filter(None, [self._for_largest_loss(request), *for_waste])) or None

    def _was_lost_in_crash(self, request: Request) -> bool:
        crash = request.error_type in failures.LOST_WITH_ENGINE and self._crashes.get(request.engine)
        return bool(crash and request.phases and request.start <= crash.start)

    def _for_largest_loss(self, request: Request) -> str | None:
        if self._was_lost_in_crash(request):
            return "Start with the report's finding `crash`, which names the step and the requests in it."
        if for_output := outputs.advice(self.recorded, request):
            return for_output
        part, seconds = parts.largest_loss(request.parts)
        cause, recomputing = cache_misses.costliest(request)
        if recomputing > max(seconds, request.seconds * MIN_ADVISED_SHARE):
            return prefixes.advice_for(self.recorded, cause)
        if seconds < request.seconds * MIN_ADVISED_SHARE:
            limit = _limit_behind_ttft(request)
            return self._speculation.advice(request) or (limit and self._advisor.advice(limit, request))
        if part == "server" and (found := self._server_stalls.longest_during(request, seconds)):
            return frozen_server.advice(found)
        if part == "server" and request.preparation:
            return remedies.FOR_PREPARATION[request.preparation[0]]
        if part == "slowdown" and (found := self._engine_slowdowns.longest_during(request, seconds)):
            return slowdowns.advice_for(self._advisor.recorded, found)
        if part == "compile" and (during := self._compiles.during(request)):
            if (key := (id(during[0]), id(during[-1]))) not in self._for_compiles:
                advice = late_compiles.advice_for(self.recorded, during)
                self._for_compiles[key] = advice and advice + UNTESTED
            return self._for_compiles[key]
        return self._advisor.advice(part, request) if remedies.has_remedy(part) else None

    def _incidents(self, request: Request) -> Iterator[str]:
        least = request.seconds * parts.NOTABLE_SHARE
        lost = request.parts.get("slowdown", 0)
        if lost >= least and (found := self._engine_slowdowns.longest_during(request, lost)):
            yield slowdowns.describe(found)
        elif lost >= least > 0 and request.error_type == "unfinished" and not self._engine_slowdowns.during(request):
            yield "That slowdown is the step that the engine never finished, and lasts until its process had gone."
        if found := self._server_stalls.longest_during(request, request.seconds):
            yield f"The API server was frozen for {duration(_overlap(found, request))} of its time."
            yield from frozen_server.evidence(found)
        elif found := self._server_slowdowns.longest_during(request, request.seconds):
            if request.parts.get("server", 0) < (frozen := _overlap(found, request)) / 2:
                yield f"Its stream froze for {duration(frozen)} in the API server, while the engine went on."
            yield slowdowns.describe(found)
        lost = request.parts.get("compile", 0)
        if lost >= least and (found := self._compiles.longest_during(request, lost)):
            which = "compile" if _overlap(found, request) >= _WHOLE * lost else "longest of the compiles"
            yield f"The {which} was of {shortened(compiles.subject(found), 80)}, and took {duration(found.seconds)}."
        if (queued := request.queued_seconds or 0) >= least:
            yield from self._order(request, queued)

    def _order(self, request: Request, queued: float) -> Iterator[str]:
        if request.lower_priority_seconds > queued / 2:
            yield "Its priority put it ahead in the queue, but took no slot from a running request."
        elif self._has_priorities:
            yield "The engine schedules by priority, so later requests can have gone first."
        elif self._ignores_priorities and request.priority is not None:
            yield "Its priority had no effect, because the engine takes requests in the order of their arrival."
