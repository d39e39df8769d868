"""A report's first line, and what a healthy one was checked against."""

from collections.abc import Callable
from typing import NamedTuple

from otel_llm_inference.report.analysis import blind_spots
from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.analysis.objectives import Judgement
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import counted, listed
from otel_llm_inference.schema import attr


class Checks(NamedTuple):
    """The subjects that were looked at, and the reason for each that could not be."""

    made: list[str]
    not_made: dict[str, str]


class _Subject(NamedTuple):
    """Related findings, and whether a recording has anything for them to be about."""

    words: str
    findings: str
    applies: Callable[[Recorded], object] = lambda recorded: True


def _has_requests(recorded: Recorded) -> int:
    return recorded.request_count


def _has_pool(recorded: Recorded) -> bool:
    return bool(recorded.request_count) and any(each.device_blocks for each in recorded.engines.values())


def _has_steps(recorded: Recorded) -> bool:
    return bool(recorded.step_count or recorded.steps)


_POOL = "preemptions and leaks"
SUBJECTS = (
    _Subject("crashes", "crash"),
    _Subject("stalls", "stall"),
    _Subject("start-up", "failed-startup slow-startup compile-cache-miss", lambda recorded: recorded.startups),
    _Subject("compiles", "late-compile eager-fallback recompile recompile-limit warmup-gap unused-bucket"),
    _Subject("slow and failed steps", "slow-step failed-step", _has_steps),
    _Subject("failed requests", "failed-request abandoned-request", _has_requests),
    _Subject("queueing and interference", "queueing interference", _has_requests),
    _Subject("overload", "overload", lambda recorded: recorded.metered.has_server),
    _Subject("uneven load", "imbalance", lambda recorded: max(len(recorded.engines), len(recorded.ranks)) > 1),
    _Subject(_POOL, "preemption leak", _has_pool),
    _Subject("large cache holders", "large-holder", _has_pool),
    _Subject("prefix-cache misses", "prefix-cache", lambda recorded: recorded.prefix_cache or _has_pool(recorded)),
    _Subject("KV transfers", "expired-lease failed-transfer", lambda recorded: recorded.metered.has_roles),
    _Subject("the API server", "slow-server preprocessing", lambda recorded: recorded.metered.has_server),
    _Subject("wasted work", "no-kv-cache blocking-generate too-many-threads speculation runaway-output", _has_requests),
    _Subject("NaN logits", "corrupted-output", _has_requests),
)


def is_healthy(findings: list[Finding]) -> bool:
    return all(each.severity == "note" for each in findings)


def checks(recorded: Recorded, findings: list[Finding], judgement: Judgement) -> Checks:
    found = Checks([each.objective.text for each in judgement.results], {})
    if not recorded.request_count:
        found.not_made["requests"] = "none was recorded"
    elif not judgement.results:
        found.not_made["latency"] = "no objective was given, such as `report --slo ttft.p95=500ms`"
    unseen = list(blind_spots.of(recorded, findings))
    for subject in (each for each in SUBJECTS if each.applies(recorded)):
        if why := next((each.why for each in unseen if each.names.intersection(subject.findings.split())), None):
            found.not_made[subject.words] = why
        else:
            found.made.append(subject.words)
    return found


def lines(recorded: Recorded, findings: list[Finding], judgement: Judgement) -> list[tuple[str, list[str]]]:
    """What "Healthy" stands on. A report that has problems leads with those."""
    if not is_healthy(findings) or not recorded.has_work:
        return []
    made, not_made = checks(recorded, findings, judgement)
    return [("Checked", ["; ".join(made)]), ("Unchecked", [f"{words}: {why}" for words, why in not_made.items()])]


def sentence(recorded: Recorded, findings: list[Finding], judgement: Judgement) -> str:
    amounts = (recorded.request_count, "request"), (recorded.step_count, "step")
    work = listed(counted(count, noun) for count, noun in amounts if count)
    if not is_healthy(findings):
        problems = counted(sum(each.severity != "note" for each in findings), "problem")
        return f"{problems} in {work}." if work else f"{problems}."
    if not recorded.step_count and (running := sum(each.running for each in recorded.still_open.values())):
        return f"No step ended, though the engine had {counted(running, 'running request')}. It may be hung."
    if not work and not recorded.steps:
        if recorded.startups and attr.ERROR_TYPE in recorded.startups[-1].root.attributes:
            return "The engine was stopped before it was ready."
        return "Nothing went wrong, but no request or step was recorded."
    # Only what could have been seen is vouched for.
    was_ready = recorded.startups or recorded.metered.has_compiles
    absent = ["late compile"] if was_ready and not recorded.compiles_in("unknown") else ["recompile"]
    absent += ["preemption", "leak"] if _POOL in checks(recorded, findings, judgement).made else []
    absent += [] if recorded.incidents.is_blind_to_stalls else ["stall"]
    healthy = f"Healthy: no {listed(absent, last=' or ')} in {work or 'the recorded steps'}."
    latency = "Every objective was met." if judgement.results else "Latency was not judged."
    return f"{healthy} {latency}" + " The API server was not seen." * bool(recorded.metered.unseen_front_ends)
