"""What went wrong with no crash of the engine to explain it."""

import signal
from collections import Counter

from otel_llm_inference.report.findings.finding import Finding
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import counted, listed, shortened
from otel_llm_inference.schema import attr, metric, span

_NO_FAULT = ("unfinished", "SystemExit", "KeyboardInterrupt", "CancelledError", "GeneratorExit")
_ASKED_TO_STOP = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def failed_steps(recorded: Recorded) -> Finding | None:
    crashed = {each.engine for each in recorded.spans(span.CRASH)}
    crashed |= {each.engine for each in recorded.totals.series(metric.CRASHES) if each.value}
    traced = Counter(
        each.attributes.text(attr.ERROR_TYPE) or "" for each in recorded.failed_steps if each.engine not in crashed
    )
    in_metrics: Counter[str] = Counter()
    for point in recorded.totals.series(metric.STEP_FAILURES):
        if point.engine not in crashed:
            in_metrics[point.attributes.text(attr.ERROR_TYPE) or ""] += round(point.value)
    errors = traced | in_metrics
    if not (
        kinds := [f"{count:,} with {shortened(kind, 40)}" for kind, count in errors.items() if kind not in _NO_FAULT]
    ):
        return None
    count = sum(count for kind, count in errors.items() if kind not in _NO_FAULT)
    summary = (
        f"{counted(count, 'step' if in_metrics else 'traced step')} failed, and the program went on: {listed(kinds)}."
    )
    return Finding("failed-step", "warning", summary, [], "Search the engine's log for those errors.", count)


def failed_command(recorded: Recorded) -> Finding | None:
    codes = [round(each.value) for each in recorded.totals.series(metric.EXIT_CODE)]
    codes = [code for code in codes if code and code - 128 not in _ASKED_TO_STOP]
    if not codes or recorded.spans(span.CRASH):
        return None
    if killed := [code - 128 for code in codes if code - 128 in set(signal.Signals)]:
        summary = f"The command was ended by {signal.Signals(killed[0]).name}."
        # To die with work is a crash, unless the engine had been asked to stop.
        if killed[0] == signal.SIGKILL and recorded.census.errors["unfinished"]:
            advice = "The engine was already stopping. Some kill themselves on their way out, as after Ctrl-C."
            return Finding("failed-command", "note", summary, [], advice, len(codes))
        advice = "Unless you sent that, check the kernel's log for an out-of-memory kill or a fault."
        return Finding("failed-command", "warning", summary, [], advice, len(codes))
    return Finding(
        "failed-command",
        "note",
        f"The command exited with code {codes[0]}.",
        [],
        "Read the end of its output.",
        len(codes),
    )
