"""Steps and pauses that took longer than their work explains. Compiles and stalls have findings of their own."""

import statistics
from collections import Counter

from otel_llm_inference.report.analysis.finding import MAX_LISTED, About, Finding, Severity, examples
from otel_llm_inference.report.analysis.findings import frozen_server
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.stalls import Frame, is_logging
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, listed, share, shortened
from otel_llm_inference.schema import attr, span

NOTE_SECONDS, WARNING_SECONDS = 0.2, 1
WARNING_SHARE = 0.05  # of the time in steps, for slowdowns that are each too short to be a warning
SLOW_STEP_SECONDS, SLOW_STEP_FACTOR = 2, 10
_CAUSES = {
    "gc": ("Python's garbage collection", ""),  # the advice depends on the engine
    "cpu_throttled": ("its cgroup's CPU quota", "Raise or remove the container's CPU limit."),
    "cpu_contention": (
        "waiting for a CPU",
        "Give the engine's processes cores of their own, or move other work off this host.",
    ),
    "gil": (
        "another thread that kept the GIL",
        "Move that thread's work to another process: the engine's loop cannot run while it holds the GIL.",
    ),
    "host": ("work on the host", "Look at what the engine's loop or its worker was doing there."),
    "device": (
        "the device",
        "Check the device's clocks, temperature and power limit, and whether another program shares it.",
    ),
    "other_rank": (
        "waiting for another data-parallel rank",
        "The ranks step together. Look for a slowdown or a compile of the late rank at that time, on its own host.",
    ),
    "server": (
        "a blocked API server",
        "Look for blocking work on the server's event loop, such as a middleware or a very long prompt.",
    ),
    "unknown": (
        "an unknown cause",
        "Nothing that was measured accounts for it. Compare its time with the host's and the device's own logs.",
    ),
}
_STOPPED = "a stopped process", "Find what stopped that process: SIGSTOP, a debugger or a profiler."
_LOGGING = "a blocked write to the log", f"{frozen_server.FOR_LOG} If the log is a file already, check its disk."


def slow_steps(recorded: Recorded) -> Finding | None:
    ended = _from_slowdowns(recorded)
    return ended if ended and ended.severity == "warning" else _not_over(recorded) or ended or _from_steps(recorded)


def _not_over(recorded: Recorded) -> Finding | None:
    """A slowdown gets its span and its cause when it ends, which may be after a window does.

    A step that never ends counts as a slowdown too. That is left to the finding on the stall or the failed requests.
    """
    last_end = max((each.end for each in (*recorded.spans(span.SLOWDOWN), *recorded.stalls)), default=0)
    hit = [it for it in recorded.requests if it.start >= last_end and "slowdown" in it.parts and not it.error_type]
    lost, whole = sum(each.parts["slowdown"] for each in hit), sum(each.seconds for each in hit)
    if not recorded.is_stored or max((each.parts["slowdown"] for each in hit), default=0) < NOTE_SECONDS:
        return None
    if lost < max(WARNING_SECONDS, WARNING_SHARE * whole):
        return None
    summary = f"A slowdown that had not ended took {share(lost, whole)} of the time of {counted(len(hit), 'request')}."
    advice = "Its cause is named when it ends, or within a minute: report on a window that ends later."
    return Finding("slow-step", "warning", summary, examples(hit), advice, 1, waiting=lost)


def _from_slowdowns(recorded: Recorded) -> Finding | None:
    found = [*filter(has_own_cause, recorded.incidents.slowdowns)]
    by_cause: Counter[tuple[str, str]] = Counter()
    for each in found:
        by_cause[_words(each)] += round(_lost(each) * 1e9)
    for name, lost in recorded.incidents.untraced_slowdowns().items():
        if name in _CAUSES:
            by_cause[_CAUSES[name]] += round(lost * 1e9)
    if (seconds := by_cause.total() / 1e9) < NOTE_SECONDS:
        return None
    (cause, advice), most = _main_cause(by_cause, len(recorded.engines))
    advice = advice or Flags(recorded).fewer_collections()
    summary = f"{counted(len(found), 'slowdown') if found else 'Slowdowns'} lost {duration(seconds)}"
    summary += f" to {cause}." if len(by_cause) == 1 else f", {duration(most / 1e9)} of it to {cause}."
    found.sort(key=_lost, reverse=True)
    is_grave = (found and _lost(found[0]) >= WARNING_SECONDS) or seconds >= max(
        WARNING_SECONDS, WARNING_SHARE * recorded.metered.seconds_in_steps
    )
    severity: Severity = "warning" if is_grave else "note"
    evidence: list[str] = [About(describe(each), each) for each in found[:MAX_LISTED]]
    stack = next((each.attributes.text(attr.STACKTRACE) for each in found if _words(each)[0] == cause), None)
    waiting = sum(_lost(each) * max(1, each.requests_named) for each in found)
    return Finding("slow-step", severity, summary, evidence, advice, len(found) or 1, seconds, stack, waiting)


def _main_cause(by_cause: Counter[tuple[str, str]], engines: int) -> tuple[tuple[str, str], int]:
    """Every other rank loses what the late one does, so the late rank's own cause comes first if it was recorded."""
    ranked = by_cause.most_common(2)
    is_echo = ranked[0][0] == _CAUSES["other_rank"] and ranked[-1][1] * engines * 2 >= ranked[0][1]
    return ranked[-1 if is_echo else 0]


def has_own_cause(slowdown: Span) -> bool:
    return _cause(slowdown) in _CAUSES


def _cause(slowdown: Span) -> str:
    return slowdown.attributes.text(attr.SLOWDOWN_CAUSE) or "unknown"


def _lost(slowdown: Span) -> float:
    return slowdown.attributes.number(attr.LOST_SECONDS) or 0


def _words(slowdown: Span) -> tuple[str, str]:
    if slowdown.attributes.get(attr.WAS_STOPPED) is True:
        return _STOPPED
    return _LOGGING if _waited_for_log(slowdown) else _CAUSES[_cause(slowdown)]


def _waited_for_log(slowdown: Span) -> bool:
    """Many slow steps that are seen there may only log too much."""
    known = slowdown.attributes
    is_pause = _cause(slowdown) in ("server", "host") and (known.integer(attr.SLOWDOWN_STEPS) or 0) <= 1
    return is_pause and is_logging(Frame(known.text(attr.FILE) or "", "", known.text(attr.FUNCTION) or ""))


def advice_for(recorded: Recorded, slowdown: Span) -> str:
    return _words(slowdown)[1] or Flags(recorded).fewer_collections()


def describe(slowdown: Span) -> str:
    known = slowdown.attributes
    first, steps = known.integer(attr.STEP_NUMBER) or 0, known.integer(attr.SLOWDOWN_STEPS) or 0
    line = f"At step {first:,}, {duration(_lost(slowdown))}"
    if steps > 1:
        usual = (known.number(attr.EXPECTED_SECONDS) or 0) / steps
        line = f"From step {first:,}, {steps:,} steps took {duration(usual + _lost(slowdown) / steps)}"
        line += f" in place of {duration(usual)}"
    line += f": {_words(slowdown)[0]}"
    if (generation := known.integer(attr.GC_GENERATION)) is not None:
        line += f" (generation {generation})"
    if thread := known.text(attr.GIL_THREAD):
        line += f", {shortened(thread)}"
    if function := known.text(attr.FUNCTION):
        line += f", in {shortened(function)} ({shortened(known.text(attr.FILE) or '', 80)}:{known.integer(attr.LINE)})"
    if pid := known.integer(attr.PID):
        line += f", process {pid}"
    if (rank := known.integer(attr.RANK)) is not None:
        line += f", rank {rank}"
    if (awaited := known.integer(attr.AWAITED_RANK)) is not None:
        line += f" (rank {awaited})"
    if reasons := known.texts(attr.THROTTLE_REASONS):
        line += f" ({listed(reasons, MAX_LISTED)})"
    if ids := known.texts(attr.REQUEST_IDS):
        others = slowdown.requests_named - 1
        line += f". It held up {shortened(ids[0], 48)}" + (f" and {others:,} more" if others else "")
    return line + (". That pace stayed, and is now expected." if known.get(attr.IS_NEW_NORMAL) is True else ".")


def _from_steps(recorded: Recorded) -> Finding | None:
    """For earlier recordings and plain modules. Only decode steps are compared: a long prompt is slow by right."""
    stalled = {each.attributes.integer(attr.STEP_NUMBER) for each in recorded.spans(span.STALL)}
    decoding = [step for step in recorded.steps if step.kind == "decode" and step.number not in stalled]
    usual = statistics.median_low(step.seconds for step in decoding) if decoding else 0
    slow = [step for step in decoding if step.seconds >= max(SLOW_STEP_SECONDS, SLOW_STEP_FACTOR * usual)]
    if not slow:
        return None
    slow.sort(key=lambda step: -step.seconds)
    summary = f"{counted(len(slow), 'decode step')} took up to {duration(slow[0].seconds)}, with no compile to blame"
    evidence = [f"Step {step.number or 0:,} took {duration(step.seconds)}." for step in slow[:3]]
    advice = "To get the stacks of the next one, set OTEL_LLM_INFERENCE_STALL_SECONDS=1."
    seconds, waiting = sum(step.seconds for step in slow), sum(step.seconds * (step.batch_size or 1) for step in slow)
    summary += f"; the usual one takes {duration(usual)}."
    return Finding("slow-step", "warning", summary, evidence, advice, len(slow), seconds, waiting=waiting)
