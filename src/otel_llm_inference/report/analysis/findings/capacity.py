"""More load than the engine can serve, and time that a change of its settings would win back."""

from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.analysis.finding import Finding, Severity
from otel_llm_inference.report.analysis.tuning.outcome import DURATION, TPOT, TTFT
from otel_llm_inference.report.analysis.tuning.overload import MIN_OVERLOAD, described, is_burst, utilisation
from otel_llm_inference.report.analysis.tuning.predictor import MIN_REQUESTS
from otel_llm_inference.report.analysis.tuning.tuner import Plan
from otel_llm_inference.report.analysis.tuning.workload import LIMITS, queued_at_limits
from otel_llm_inference.report.model.distribution import percentile
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import duration, rate, share
from otel_llm_inference.schema.outcomes import MIN_SHARE
from otel_llm_inference.schema.parts import PARTS

NOTICEABLE_SECONDS = 0.25  # of a wait for the first token
_MIN_SEARCHED_SHARE = 0.05  # of requests' time. Where the scheduler cost them less, there is nothing to search for
_MIN_NAMED_SHARE = 0.01  # of requests' time, for a finding on the queue
_LARGE_GAINS = {TTFT: 0.5, TPOT: 0.75, DURATION: 0.75}  # what is left of the p95


def _main_limit(recorded: Recorded) -> str:
    return max(LIMITS, key=lambda part: recorded.traffic.seconds_by_part.get(part, 0))


def _queued(recorded: Recorded) -> tuple[float, float]:
    """The seconds that requests waited at the scheduler's limits, and all of their time."""
    spent = recorded.traffic.seconds_by_part
    return sum(spent.get(part, 0) for part in LIMITS), sum(spent.values())


def _has_standing_queue(recorded: Recorded) -> bool:
    (queued, whole), count = _queued(recorded), recorded.request_count
    is_long = queued >= max(MIN_SHARE * whole, NOTICEABLE_SECONDS * count)
    return is_long and count >= MIN_REQUESTS and recorded.metered.has_server


def overload(advisor: Advisor) -> Finding | None:
    recorded = advisor.recorded
    # With a rank that is not in use, the rate at which requests were served is not the engine's capacity.
    if not _has_standing_queue(recorded) or recorded.imbalance.is_main_cause:
        return None
    if now := advisor.unchanged:
        arriving, served = now.predictor.arrival_rate, utilisation(now.predictor, {}) and now.capacity
    else:
        arriving, served = _measured_rates(recorded)
    if not served or arriving < MIN_OVERLOAD * served:
        return None
    (queued, whole), part = _queued(recorded), _main_limit(recorded)
    measured = f"{rate(arriving)} requests/s arrived, and this engine served only {rate(served)} requests/s."
    summary = described(arriving, served) if now else measured
    evidence = [f"Requests spent {share(queued, whole)} of their time in the queue, mostly {PARTS[part]}."]
    # It is the cause of all waiting, so it comes first.
    advice = remedies.remedy(recorded, part)
    return Finding("overload", "warning", summary, evidence, advice, recorded.request_count, waiting=whole, part=part)


def _measured_rates(recorded: Recorded) -> tuple[float, float | None]:
    """Requests a second that arrived, and that were served. An engine that always had a queue served all it could."""
    requests = [each for each in recorded.requests if each.phases]
    if not recorded.census.is_all_traced or len(requests) < MIN_REQUESTS or len({it.engine for it in requests}) > 1:
        return 0, None
    # The first half is left out, since clients that wait for answers all begin at once.
    later = requests[len(requests) // 2 :]
    arriving = (len(later) - 1) * 1e9 / max(1, later[-1].start - later[0].start)
    if any(queued_at_limits(each) < NOTICEABLE_SECONDS for each in later) or is_burst(len(requests), arriving):
        return arriving, None
    emptied = max(each.start + (each.queued_seconds or 0) * 1e9 for each in later)
    ends = sorted(each.end for each in requests if not each.outcome and later[0].start <= each.end <= emptied)
    return arriving, (len(ends) - 1) * 1e9 / max(1, ends[-1] - ends[0]) if len(ends) >= MIN_REQUESTS // 2 else None


def winnable(advisor: Advisor) -> Finding | None:
    """Waits that are too short to stand out one by one count too, if they add up or a setting would end them."""
    recorded = advisor.recorded
    queued, whole = _queued(recorded)
    plan = advisor.plan if _is_worth_a_search(recorded) and advisor.plan and advisor.plan.changes else None
    if not plan and not _has_standing_queue(recorded):
        return None
    is_large = _has_standing_queue(recorded) or (plan and _wins_much(plan))
    spent = recorded.traffic.seconds_by_part
    if queued < _MIN_NAMED_SHARE * whole and not _has_noticeable_waits(recorded):
        queued = 0  # the plan may end this wait too, but its gain comes from elsewhere
    for name, part, lost in (
        ("queueing", _main_limit(recorded), queued),
        ("interference", "interference", spent.get("interference")),
    ):
        is_raised = not plan or _has_standing_queue(recorded) or ((fix := advisor.fix(part)) and fix.plan is plan)
        if lost and is_raised:
            # The figure for the queue is of all its limits, so it must not pass for that of one.
            is_mixed = share(lost, whole) != share(spent.get(part, 0), whole)
            summary = (
                f"Requests spent {share(lost, whole)} of their time {'in the queue, mostly ' * is_mixed}{PARTS[part]}"
            )
            summary += f", {duration(lost / recorded.request_count)} each on average."
            advice = remedies.remedy(recorded, part)
            severity: Severity = "warning" if is_large and not _is_accepted(advisor, name) else "note"
            return Finding(name, severity, summary, [], advice, recorded.request_count, waiting=lost, part=part)
    return None


def _is_accepted(advisor: Advisor, name: str) -> bool:
    """Whether the operator has no use for the gain. An objective for TPOT alone says nothing of a queue."""
    results = advisor.judgement.results
    is_judged = any(name != "queueing" or each.objective.kind in (TTFT, DURATION) for each in results)
    return not advisor.recorded.metered.has_server or (is_judged and all(each.is_met for each in results))


def _is_worth_a_search(recorded: Recorded) -> bool:
    if len(recorded.requests) < MIN_REQUESTS:
        return False
    (queued, whole), spent = _queued(recorded), recorded.traffic.seconds_by_part
    if queued + spent.get("interference", 0) + spent.get("preempted", 0) >= _MIN_SEARCHED_SHARE * whole > 0:
        return True
    return _has_noticeable_waits(recorded)


def _has_noticeable_waits(recorded: Recorded) -> bool:
    return percentile(sorted(map(queued_at_limits, recorded.requests)), 95) >= NOTICEABLE_SECONDS


def _wins_much(plan: Plan) -> bool:
    for kind, left in _LARGE_GAINS.items():
        before, after = plan.predictor.backtest.percentile(kind, 95), plan.outcome.percentile(kind, 95)
        if after < left * before and (kind is TPOT or before - after >= NOTICEABLE_SECONDS):
            return True
    return False
