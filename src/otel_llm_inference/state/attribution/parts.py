"""Turns a request's stretches into its parts, by reading the engine's timeline between their ends."""

from collections.abc import Iterator, Sequence

from otel_llm_inference.state.attribution.admission import BATCH_SLOTS, KV_BLOCKS, TOKEN_BUDGET
from otel_llm_inference.state.attribution.blame import INTERFERENCE, LORA
from otel_llm_inference.state.attribution.timeline import Spent, Timeline
from otel_llm_inference.state.requests.account import PREEMPTED, QUEUED, RUNNING, Account, Stretch
from otel_llm_inference.state.requests.request import PREFILL, Request

Holds = Sequence[tuple[int, str | None]]


def settle_all(request: Request, account: Account, timeline: Timeline, left: int, stuck: int, end: int) -> None:
    """Make the request's parts add up to the time from its arrival until `end`.

    It left the engine at `left`. If it did so in a step that never ended, `stuck` is when that step was due.
    """
    stretches, account.stretches = account.stretches, []
    if request.phase.name == PREFILL:  # it ended before its first token
        stretches[-1].prefill_end = left
    for at, stretch in enumerate(stretches, 1):
        until = min(stretches[at].start, stuck) if at < len(stretches) else stuck
        settle(account, stretch, max(stretch.start, until), timeline, request.holds)
    account.step_time += account.culprit.sampling_time
    account.caused = account.culprit.queueing, account.culprit.interference
    if (stuck := max(stuck, stretches[0].start)) < left:
        _add_time_stuck(request, account, stuck, left)
    _add_time_outside(request, account, end - request.arrival - sum(account.parts.values()))
    for wait in request.reply.thread_waits if request.reply else ():
        if waited := min(wait.nanoseconds, account.parts.get("server", 0)):
            account.parts["server"] -= waited
            account.add(wait.part, waited)
    # Tokens that were made while the reply's status was held back kept nobody waiting. The server did.
    if held_back := min(request.held_back, account.parts.get("decode", 0)):
        account.parts["decode"] -= held_back
        account.add("server", held_back)
    account.close_books(may_reopen=request.queued is None)  # a scheduler may yet hear of it


def settle(account: Account, stretch: Stretch, end: int, timeline: Timeline, holds: Holds) -> None:
    account.open_books()
    if stretch.kind == RUNNING:
        _settle_running(account, stretch, end, timeline)
    else:
        _settle_waiting(account, stretch, end, timeline, holds)


def _settle_running(account: Account, stretch: Stretch, end: int, timeline: Timeline) -> None:
    """It is `prefill` until its last prefill step ends, and then `decode`, less what others' prefills added."""
    middle = min(max(stretch.start, stretch.prefill_end), end)
    in_prefill, in_decode = timeline.between(stretch.start, middle), timeline.between(middle, end)
    own = min(stretch.own_prefill, in_prefill.prefills)
    prefill = middle - stretch.start - _add_standstills(account, in_prefill) - (in_prefill.prefills - own)
    decode = end - middle - _add_standstills(account, in_decode) - in_decode.prefills
    if options := sum(stretch.options.values()):
        prefill, decode = _less_options(account, stretch, options, prefill, decode)
    again = _time_computing_again(stretch, prefill)
    account.add(PREEMPTED, again)
    account.add("prefill", prefill - again)
    account.add("decode", decode)
    interference = in_prefill.prefills - own + in_decode.prefills
    account.add(INTERFERENCE, interference)
    account.blame(stretch.shares.get(INTERFERENCE), INTERFERENCE, interference)
    account.step_time += own + in_prefill.per_member + in_decode.per_member


def _less_options(
    account: Account, stretch: Stretch, options: float, prefill: float, decode: float
) -> tuple[float, float]:
    """Book what others' sampling options added to its steps, and return what is left of its prefill and decode."""
    taken = max(0, min(options, prefill + decode))
    account.add(INTERFERENCE, taken)
    for option, nanoseconds in stretch.options.items():
        account.blame(stretch.shares[option], INTERFERENCE, nanoseconds * taken / options)
    from_decode = max(0, min(taken, decode))
    return prefill - (taken - from_decode), decode - from_decode


def _time_computing_again(stretch: Stretch, prefill: float) -> float:
    """The part of a prefill that went to tokens which a preemption had thrown away."""
    if stretch.tokens_again and stretch.prefill_tokens <= stretch.tokens_again + 1:
        return prefill
    return prefill * stretch.tokens_again / (stretch.prefill_tokens or 1)


def _settle_waiting(account: Account, stretch: Stretch, end: int, timeline: Timeline, holds: Holds) -> None:
    """A request waits for a reason of its own while it is held, and otherwise for whatever each step lacked."""
    waits: dict[str, float] = {}
    for start, stop, reason in _split_by_holds(stretch.start, end, holds):
        if reason is None:
            _add_wait_for_room(account, stretch.kind, stop - start, timeline.between(start, stop), waits)
        else:
            account.add(_part_of(reason), stop - start)
            waits[reason] = waits.get(reason, 0) + stop - start
    for reason, nanoseconds in waits.items():
        part = PREEMPTED if stretch.kind == PREEMPTED and reason != LORA else _part_of(reason)
        account.blame(stretch.shares.get(reason), part, nanoseconds)


def _split_by_holds(start: int, end: int, holds: Holds) -> Iterator[tuple[int, int, str | None]]:
    reason = None
    for time, next_reason in *holds, (end, None):
        if (stop := min(time, end)) > start:
            yield start, stop, reason
            start = stop
        reason = next_reason


def _add_wait_for_room(account: Account, kind: str, nanoseconds: int, spent: Spent, waits: dict[str, float]) -> None:
    """All of a preempted request's wait is `preempted`, but its culprits are found as a queued request's are."""
    rest = nanoseconds - _add_standstills(account, spent)
    for reason, amount in (
        (KV_BLOCKS, spent.kv_blocks),
        (BATCH_SLOTS, spent.batch_slots),
        (TOKEN_BUDGET, spent.token_budget),
        (INTERFERENCE, spent.prefills_with_room),
    ):
        if amount:
            waits[reason] = waits.get(reason, 0) + amount
            if kind == QUEUED:
                account.add(_part_of(reason), amount)
                rest -= amount
    account.add("queue.other" if kind == QUEUED else PREEMPTED, rest)


def _part_of(reason: str) -> str:
    return reason if reason == INTERFERENCE else f"queue.{reason}"


def _add_standstills(account: Account, spent: Spent) -> float:
    """Book the time in which the whole engine stood still, and return it."""
    if standstills := spent.compile + spent.slowdown + spent.resting:
        account.add("compile", spent.compile)
        account.add("slowdown", spent.slowdown)
        account.add("queue.other", spent.resting)
    return standstills


def _add_time_stuck(request: Request, account: Account, start: int, end: int) -> None:
    """The timeline has nothing on a step that has not ended."""
    compiling = sum(max(0, b - max(a, start)) for wait in request.compile_waits for a, b in wait.until(end))
    account.add("compile", min(compiling, end - start))
    account.add("slowdown", end - start - compiling)


def _add_time_outside(request: Request, account: Account, outside: float) -> None:
    """What is left was spent outside the engine. With no server, most of that is in a queue that we do not see."""
    received = request.received
    if received and received.is_served:
        paused = max(0, min(outside, received.paused))
        account.add("queue.other", paused)
        account.add("server", outside - paused)
    else:
        prepared = min(outside, sum(received.preparation.values())) if received else 0
        account.add("server", prepared)
        account.add("queue.other", outside - prepared)
