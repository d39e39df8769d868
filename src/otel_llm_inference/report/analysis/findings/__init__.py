"""Findings in plain words, worst first."""

from dataclasses import replace

from otel_llm_inference.report.analysis import remedies, tenants
from otel_llm_inference.report.analysis.advisor import UNTESTED, Advisor
from otel_llm_inference.report.analysis.finding import GRAVEST, NAMES, SEVERITIES, Finding
from otel_llm_inference.report.analysis.findings import (
    cache,
    capacity,
    compile_cache,
    compiling,
    failed_startup,
    failures,
    imbalance,
    late_compiles,
    lost_data,
    outputs,
    prefixes,
    preprocessing,
    slow_startup,
    slowdowns,
    speculation,
    startup,
    waiting,
    waste,
)
from otel_llm_inference.report.analysis.findings.missed_objectives import missed
from otel_llm_inference.report.analysis.findings.open_requests import open_queue
from otel_llm_inference.report.gc_pause import without_collections
from otel_llm_inference.report.model.recorded import Recorded

_DETECTORS = (
    failures.crashes,
    failures.stalls,
    failures.failed_requests,
    waiting.abandoned_requests,
    cache.expired_leases,
    cache.failed_transfers,
    failures.failed_steps,
    failures.failed_command,
    late_compiles.late_compiles,
    compiling.eager_fallbacks,
    compiling.raised_at_limit,
    compiling.recompiles,
    compile_cache.cache_misses,
    failed_startup.failed_startups,
    slow_startup.slow_startup,
    startup.warmup_gaps,
    startup.unused_buckets,
    cache.leaks,
    cache.preemptions,
    cache.large_holders,
    prefixes.prefix_misses,
    slowdowns.slow_steps,
    imbalance.imbalance,
    waste.no_kv_cache,
    waste.blocking_generate,
    waste.too_many_threads,
    waiting.queueing,
    waiting.interference,
    waiting.outside_engine,
    preprocessing.busy_threads,
    outputs.corrupted_outputs,
    outputs.runaway_outputs,
    speculation.speculation,
    lost_data.lost_data,
)
# The advice of these says where to look, and promises no gain that a replay could test.
_TO_LOOK_INTO = {*GRAVEST, "incomplete-data", "expired-lease", "corrupted-output", "runaway-output", "slo"}
_TO_LOOK_INTO |= {name for name in NAMES if name.startswith(("failed-", "slow-"))}
_WAITS = {"queueing": "queueing", "overload": "queueing", "interference": "interference"}  # that a tenant can cause


@without_collections()
def detect(recorded: Recorded) -> list[Finding]:
    """Those that take no replay."""
    return [found for detector in _DETECTORS if (found := detector(recorded))]


def gravest(recorded: Recorded) -> list[Finding]:
    """Those that are named in `GRAVEST`. They need no details of the requests."""
    detectors = failures.crashes, failed_startup.failed_startups, failures.stalls, cache.leaks
    return [found for detector in detectors if (found := detector(recorded))]


@without_collections()
def diagnose(advisor: Advisor) -> list[Finding]:
    found = {each.name: each for each in detect(advisor.recorded)}
    for each in filter(
        None,
        [
            capacity.overload(advisor),
            capacity.winnable(advisor),
            queue := open_queue(advisor.recorded),
            missed(advisor),
        ],
    ):
        known = found.get(each.name, each)
        found[each.name] = replace(known, severity=min(known.severity, each.severity, key=SEVERITIES.index))
    if queue and (known := found[queue.name]).summary != queue.summary:
        found[queue.name] = replace(known, evidence=[queue.summary, *known.evidence])
    for name in found.keys() & _WAITS:
        found[name] = replace(
            found[name], evidence=[*found[name].evidence, *tenants.behind(advisor.recorded, _WAITS[name])]
        )
    ranked = [_advised(advisor, each) for each in sorted(found.values(), key=_worst_first)]
    for at, each in enumerate(ranked):
        if each.advice == remedies.END_RUNAWAYS:
            continue
        if advisor.no_prediction and each.part and remedies.is_the_schedulers(advisor.recorded, each.part):
            ranked[at] = replace(each, evidence=[*each.evidence, f"No fix could be tested. {advisor.no_prediction}"])
            break
    return ranked


def _advised(advisor: Advisor, finding: Finding) -> Finding:
    part = finding.part or (finding.plan and remedies.FOR_BLOCKS[0])  # a plan may ask for a larger pool
    if part and remedies.is_due_to_runaways(advisor.recorded, part):
        return replace(finding, advice=remedies.END_RUNAWAYS, plan=None)
    if finding.plan or (finding.name in _TO_LOOK_INTO and not finding.part):
        return finding
    if finding.part and (fix := advisor.fix(finding.part)):
        return replace(finding, advice=fix.text, plan=fix.plan)
    return replace(finding, advice=finding.advice + UNTESTED)


def _worst_first(finding: Finding) -> tuple[int, int, float, float]:
    gravity = GRAVEST.index(finding.name) if finding.name in GRAVEST else len(GRAVEST)
    return SEVERITIES.index(finding.severity), gravity, -finding.waiting, -(finding.seconds or 0)
