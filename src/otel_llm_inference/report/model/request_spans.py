"""Makes requests of their spans."""

from array import array
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from sys import intern

from otel_llm_inference.report.model import reuse
from otel_llm_inference.report.model.requests import PHASES, Lease, Phase, Request
from otel_llm_inference.report.model.reuse import Turn
from otel_llm_inference.report.model.telemetry import Attributes, Span
from otel_llm_inference.schema import attr
from otel_llm_inference.schema.parts import Delay, TenantDelay, main_preparation

_PART_OF = {key: part for part, key in attr.TIME_IN.items()}


class Requests:
    """A builder that joins each request with its child spans, which may come before it or in another file."""

    def __init__(self, has_details: bool) -> None:
        self._has_details = has_details
        self._requests: list[Request] = []
        self._keys = array("q")  # by which each one's children name it
        self._leases: dict[int, Lease] = {}
        self._phases: dict[int, list[Phase]] = {}

    def add_lease(self, found: Span) -> None:
        blocks, has_expired = found.attributes.integer(attr.KV_BLOCKS), found.attributes.get(attr.LEASE_EXPIRED)
        self._leases[hash((found.trace_id, found.parent_id))] = Lease(blocks or 0, found.seconds, has_expired is True)

    def add_phase(self, found: Span) -> None:
        phases = self._phases.setdefault(hash((found.trace_id, found.parent_id)), [])
        start = phases[-1].end if phases and phases[-1].end == found.start else found.start  # one object for both
        phases.append(Phase(start, found.end, PHASES[found.name]))

    def add(self, found: Span) -> None:
        request = _request(found)
        if self._has_details:
            _add_details(request, found)
        self._requests.append(request)
        self._keys.append(hash((found.trace_id, found.span_id)))

    def by_arrival(self) -> list[Request]:
        """It is called once, since it lets go of the children."""
        for key, request in zip(self._keys, self._requests, strict=True):
            request.phases, request.lease = tuple(sorted(self._phases.get(key, ()))), self._leases.get(key)
            _add_phase_times(request)
        self._phases = {}
        requests = sorted(self._requests, key=attrgetter("start", "id"))
        _follow_sessions_across_launches(requests)
        return requests


def _follow_sessions_across_launches(in_order: Sequence[Request]) -> None:
    """A reporter knows only the turns of its own launch, and a load balancer may have sent the last to a replica."""
    last: dict[tuple[str | None, str | None, str], Request] = {}
    for request in in_order:
        if request.session and request.input_tokens and not request.half:
            before = last.get(key := (request.model, request.tenant, request.session))
            if before is not None and before.engine.launch != request.engine.launch:
                turn = Turn(before.id, before.input_tokens or 0, (request.start - before.start) / 1e9, True, None)
                request.reuse = request.reuse._replace(previous_turn=turn)
            last[key] = request


def _add_phase_times(request: Request) -> None:
    queued = preempted = None
    for each in request.phases:
        if each.name == "queue":
            queued = (queued or 0) + each.end - each.start
        elif each.name == "preempted":
            preempted = (preempted or 0) + each.end - each.start
    request.queued_seconds = None if queued is None else queued / 1e9
    request.preempted_seconds = preempted / 1e9 if preempted is not None else 0.0 if request.preemptions == 0 else None
    if request.time_to_first_token is None and request.output_tokens:  # the first release left it out
        ends = [each.start for each in request.phases if each.name == "decode"]
        ends += [request.end] if request.output_tokens == 1 else []
        request.time_to_first_token = (ends[0] - request.start) / 1e9 if ends else None


def _request(found: Span) -> Request:
    """The loader has checked the type of each number, so only texts need it here."""
    known, get = found.attributes, found.attributes.get
    reasons = known.texts(attr.FINISH_REASONS)
    return Request(  # by position, since so many keywords take as long as all the rest
        known.text(attr.REQUEST_ID) or "",
        _shared(get(attr.MODEL)),
        found.engine,
        found.start,
        found.seconds,
        get(attr.INPUT_TOKENS),
        get(attr.OUTPUT_TOKENS),
        get(attr.CACHED_TOKENS),
        get(attr.PREEMPTIONS),
        get(attr.RECOMPUTED_TOKENS),
        _as_float(get(attr.COMPILE_WAIT_SECONDS)),
        _as_float(get(attr.TIME_TO_FIRST_TOKEN)),
        known.text(attr.ERROR_TYPE),
        intern(reasons[0]) if reasons else None,
        get(attr.INCOMPLETE) is True,
        get(attr.IS_STREAMED) is False,
        get(attr.LAG_BEFORE_SECONDS) or 0,
        {_PART_OF[key]: float(known[key]) for key in filter(_PART_OF.__contains__, known) if known[key] > 0},
        known.text(attr.ENGINE_ROLE),
        known.text(attr.PREFILL_ID),
    )


def _add_details(request: Request, found: Span) -> None:
    """What it held, whom it met, and what else only an explanation or a finding needs."""
    known, get = found.attributes, found.attributes.get
    request.id, request.trace_id = intern(request.id), found.trace_id  # others name it
    request.response_id = known.text(attr.RESPONSE_ID)
    request.tenant = _shared(get(attr.TENANT))
    request.device_blocks_peak = get(attr.DEVICE_BLOCKS_PEAK)
    request.host_blocks_peak = get(attr.HOST_BLOCKS_PEAK)
    request.shared_blocks_peak = get(attr.SHARED_BLOCKS_PEAK)
    request.block_seconds = _as_float(get(attr.BLOCK_SECONDS))
    if seconds := get(attr.TIMELINE_SECONDS):
        request.timeline_seconds = array("d", seconds)
    if blocks := get(attr.TIMELINE_DEVICE):
        request.timeline_device = _compact(blocks)
    if blocks := get(attr.TIMELINE_HOST):
        request.timeline_host = _compact(blocks)
    if attr.DELAYED_BY_IDS in known:
        request.delayed_by = _delays(known)
    if attr.BY_TENANT_NAMES in known:
        request.delayed_by_tenants = _tenant_delays(known)
    request.transferred_tokens = get(attr.TRANSFERRED_TOKENS)
    request.transferred_bytes = get(attr.TRANSFERRED_BYTES)
    request.max_tokens = get(attr.MAX_TOKENS)
    request.ignores_eos = get(attr.IGNORES_EOS) is True
    request.priority = get(attr.PRIORITY)
    request.own_call_seconds = get(attr.OWN_CALL_SECONDS) or 0
    request.lower_priority_seconds = get(attr.LOWER_PRIORITY_SECONDS) or 0
    request.step_seconds = _as_float(get(attr.STEP_SECONDS))
    request.caused_queueing = get(attr.CAUSED["queueing"]) or 0
    request.caused_interference = get(attr.CAUSED["interference"]) or 0
    request.drafted_tokens = get(attr.DRAFTED_TOKENS, 0)
    request.accepted_tokens = get(attr.ACCEPTED_TOKENS, 0)
    request.output_steps = get(attr.OUTPUT_STEPS, 0)
    request.is_runaway = get(attr.IS_RUNAWAY) is True
    request.corrupted_step = get(attr.CORRUPTED_STEP)
    request.prefix_tokens = get(attr.PREFIX_TOKENS)
    request.prefix_id = _shared(get(attr.PREFIX_ID))
    request.session = _shared(get(attr.SESSION))
    request.reuse = reuse.of(known)
    if "server" in request.parts:
        activities = {name: known[key] for name, key in attr.PREPARATION_SECONDS.items() if key in known}
        request.preparation = main_preparation(activities, request.parts)
    if wasted := known.keys() & attr.OF_WASTE:
        request.waste = Attributes({key: known[key] for key in wasted})


def _delays(known: Attributes) -> tuple[Delay, ...]:
    """Names are interned, since one culprit has many victims."""
    get, texts = known.get, known.texts
    tenants = [intern(each) or None for each in texts(attr.DELAYED_BY_TENANTS)]
    ranks = [int(each) if each >= 0 else None for each in get(attr.DELAYED_BY_RANKS, ())]
    responses = [intern(each) or None for each in texts(attr.DELAYED_BY_RESPONSES)]
    columns = (
        map(intern, texts(attr.DELAYED_BY_IDS)),
        tenants or repeat(None),
        map(intern, texts(attr.DELAYED_BY_PARTS)),
        get(attr.DELAYED_BY_SECONDS, ()),
        ranks or repeat(None),
        [*map(intern, texts(attr.DELAYED_BY_WORK))] or repeat("prefill"),
        get(attr.DELAYED_BY_OTHER_SECONDS) or repeat(0.0),
        get(attr.DELAYED_BY_SEQUENCES) or repeat(1),
        responses or repeat(None),
    )
    return tuple(map(Delay, *columns))


def _tenant_delays(known: Attributes) -> tuple[TenantDelay, ...]:
    names, parts = map(intern, known.texts(attr.BY_TENANT_NAMES)), map(intern, known.texts(attr.BY_TENANT_PARTS))
    elsewhere = known.get(attr.BY_TENANT_OTHER_SECONDS) or repeat(0.0)
    return tuple(map(TenantDelay, names, parts, known.get(attr.BY_TENANT_SECONDS, ()), elsewhere))


def _compact(counts: Sequence[int]) -> Sequence[int]:
    try:
        return array("I", counts)
    except OverflowError:
        return counts


def _shared(text: object) -> str | None:
    """One copy of a text that many requests have."""
    return intern(text) if type(text) is str else None


def _as_float(number: float | None) -> float | None:
    return None if number is None else float(number) or 0.0  # one object for all the zeros
