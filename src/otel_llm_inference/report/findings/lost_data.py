"""What was not seen, so that a quiet report is not taken for a clean one."""

from otel_llm_inference.report.findings.finding import Finding
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import counted, listed, shortened
from otel_llm_inference.schema import attr, metric

_DROPPED = {
    "overrun": ("event", "overwritten in a journal", "Raise OTEL_LLM_INFERENCE_JOURNAL_MEGABYTES."),
    "error": ("event", "that the reporter failed on", "Set OTEL_LLM_INFERENCE_LOG_LEVEL=debug for the traceback."),
    "queue_full": ("span", "that found the queue full", "Raise OTEL_BSP_MAX_QUEUE_SIZE."),
    "export_failed": ("span", "whose export failed", "Check that the collector keeps up."),
    "request_lost": ("request", "whose start or end was never seen", ""),
    "reporter_replaced": ("reporter", "with what it had not yet exported", ""),
}


def lost_data(recorded: Recorded) -> Finding | None:
    losses, advice, evidence = [], [], []
    hooks = {
        point.attributes.text(attr.HOOK_NAME): state
        for point in sorted(recorded.totals.series(metric.HOOK_STATUS), key=lambda point: point.time)
        if point.value and (state := point.attributes.text(attr.HOOK_STATE)) != "active"
    }
    if hooks:
        losses.append(f"{counted(len(hooks), 'hook')} did not work")
        evidence.append(f"{listed(f'{hook} ({state})' for hook, state in hooks.items())}.")
        advice.append("Run `otel-llm-inference doctor`.")
    silent = [rank for each in recorded.startups for rank in each.root.attributes.texts(attr.SILENT_RANKS)]
    if silent:
        losses.append(f"{counted(len(silent), 'rank')} sent nothing")
        evidence.append(f"Silent: {listed(silent)}.")
        advice.append("Start every worker instrumented, with the same variables.")
    dropped = recorded.totals.by(metric.DROPPED, attr.DROP_REASON)
    # The rate cap is by design, and the metrics count what it leaves out. No report reads the input dump.
    dropped = {reason: n for reason, n in dropped.items() if reason != "rate_cap" and not reason.startswith("dump_")}
    for reason, count in dropped.items():
        noun, why, fix = _DROPPED.get(reason, ("item", f"({shortened(reason)})", ""))
        losses.append(f"we lost {counted(count, noun)} {why}")
        advice.append(fix)
    if not losses:
        return None
    if touched := sum(each.incomplete for each in recorded.requests):
        evidence.append(f"The figures of {counted(touched, 'request')} may be low.")
    summary = f"This report may miss things: {'; '.join(losses)}."
    fixes = " ".join(filter(None, advice)) or "Read the warnings from otel-llm-inference in the engine's log."
    return Finding(
        "incomplete-data", "warning", summary, evidence, fixes, len(hooks) + len(silent) + sum(dropped.values())
    )
