"""What was not seen, so that a quiet report is not taken for a clean one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.model.figures.census import OUTCOME_METRIC
from otel_llm_inference.report.model.recorded import AS_AFTER_CAP, Recorded
from otel_llm_inference.report.wording import counted, listed, shortened
from otel_llm_inference.schema import attr

_READ_EXPORT_WARNING = "A warning from otel-llm-inference in the engine's log says why each export failed."
_DROPPED = {
    "overrun": (
        "event",
        "that a journal did not keep",
        "If the engine's log says that a journal was emptied or could not be written, set "
        "OTEL_LLM_INFERENCE_JOURNAL_DIR to a folder that has room and that nothing cleans. "
        "If it does not, the journal was too small: raise OTEL_LLM_INFERENCE_JOURNAL_MEGABYTES.",
    ),
    "error": ("event", "that the reporter failed on", "Set OTEL_LLM_INFERENCE_LOG_LEVEL=debug for the traceback."),
    "queue_full": ("span", "that found the queue full", "Raise OTEL_BSP_MAX_QUEUE_SIZE."),
    "export_failed": ("span", "whose export failed", _READ_EXPORT_WARNING),
    "metrics_refused": ("metric point", "that the collector refused", _READ_EXPORT_WARNING),
    "request_lost": ("request", "whose start or end was never seen", ""),
    "reporter_replaced": ("reporter", "with what it had not yet exported", ""),
    "process_lost": ("process", "that had no journal", "Give OTEL_LLM_INFERENCE_JOURNAL_DIR room."),
    "history": ("span", "that could not be written in time", "The engine's log says why. Give that disk room."),
    "recording_cap": ("export", "to the recording's size cap", "Raise --max-megabytes."),
    "recording_unwritten": ("export", "that could not be written", "Give --out a disk with room."),
    "recording_refused": ("export", "that `run` refused as damaged or too large", ""),
}
_UNFINISHED = "the recording is unfinished"


class _Loss(NamedTuple):
    """One kind of telemetry that is missing, and how to keep it next time."""

    words: str
    amount: int
    advice: str = ""
    evidence: Sequence[str] = ()


def lost_data(recorded: Recorded) -> Finding | None:
    kinds = _ends, _hooks, _ranks, _dropped, _damage, _cut_spans, _spans_not_here, _deltas, _numbers, _untraced
    if not (losses := [loss for kind in (_other_launches, *kinds) for loss in kind(recorded)]):
        return None
    evidence = [line for loss in losses for line in loss.evidence]
    if touched := sum(each.incomplete for each in recorded.requests):
        evidence.append(f"The figures of {counted(touched, 'request')} may be low.")
    summary = f"This report may miss things: {'; '.join(loss.words for loss in losses)}."
    advice = " ".join(dict.fromkeys(loss.advice for loss in losses if loss.advice))
    advice = advice or "Read the warnings from otel-llm-inference in the engine's log."
    return Finding("incomplete-data", "warning", summary, evidence, advice, sum(loss.amount for loss in losses))


def _other_launches(recorded: Recorded) -> Iterator[_Loss]:
    """Otherwise a server that crashed a minute ago, and was started again, would be healthy."""
    if names := recorded.unread_deaths:
        words = f"it leaves out {counted(len(names), 'launch')} that died in this window"
        yield _Loss(words, len(names), f"Give --launch {names[-1]}, or --launch all.")


def _ends(recorded: Recorded) -> Iterator[_Loss]:
    marks = recorded.metered.end_marks
    unended = [whose for whose, has_ended in marks if not has_ended]
    has_reporters = any(whose == "reporter" for whose, _ in marks)
    if "recording" in unended:
        cause = "`run` is still going or was cut short, a reporter was killed, or an engine outlived the command."
        yield _Loss(_UNFINISHED, len(unended), "`otel-llm-inference blackbox` may have the end.", [cause])
    elif unended and recorded.is_stored:
        cause = "Its reporter was killed, or cannot write, so its last seconds are missing."
        yield _Loss("the launch has no end", len(unended), "`otel-llm-inference blackbox` may have the end.", [cause])
    elif unended:
        cause = f"{counted(len(unended), 'reporter')} sent no end mark: still running, killed, or cut off."
        yield _Loss(_UNFINISHED, len(unended), "Give all the files, written after the engine has ended.", [cause])
    elif recorded.is_excerpt and not has_reporters:
        yield _Loss("it has only the traces that were downloaded, and no metrics", 1, "`run` records everything.")
    elif recorded.counted_spans and not has_reporters:
        yield _Loss("there are no metrics, which count the losses and mark the end", 1, "Give the metrics too.")


def _hooks(recorded: Recorded) -> Iterator[_Loss]:
    if hooks := recorded.metered.broken_hooks:
        names = f"{listed(f'{hook} ({state})' for hook, state in hooks.items())}."
        yield _Loss(
            f"{counted(len(hooks), 'hook')} did not work", len(hooks), "Run `otel-llm-inference doctor`.", [names]
        )


def _ranks(recorded: Recorded) -> Iterator[_Loss]:
    if silent := [rank for each in recorded.startups for rank in each.root.attributes.texts(attr.SILENT_RANKS)]:
        advice = "Start every worker instrumented, with the same variables."
        yield _Loss(f"{counted(len(silent), 'rank')} sent nothing", len(silent), advice, [f"Silent: {listed(silent)}."])


def _dropped(recorded: Recorded) -> Iterator[_Loss]:
    for reason, count in recorded.metered.dropped.items():
        # The rate cap is by design, and the metrics count what it leaves out. No report reads the input dump.
        if reason != "rate_cap" and not reason.startswith("dump_") and (reason != "history" or recorded.is_stored):
            noun, why, fix = _DROPPED.get(reason, ("item", f"({shortened(reason)})", ""))
            yield _Loss(f"we lost {counted(count, noun)} {why}", count, fix)


def _damage(recorded: Recorded) -> Iterator[_Loss]:
    if damage := recorded.damage:
        advice = "Use whole copies of the files, if there are any."
        is_explained = "recording_cap" in recorded.metered.dropped
        if named := [each for each in damage if not (is_explained and each.endswith(AS_AFTER_CAP))]:
            yield _Loss("parts of the files are missing or cannot be read", len(named), advice, named[:3])


def _cut_spans(recorded: Recorded) -> Iterator[_Loss]:
    if count := recorded.cut_spans:
        yield _Loss(
            f"{counted(count, 'span')} lost attributes to a limit", count, "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."
        )


def _deltas(recorded: Recorded) -> Iterator[_Loss]:
    if gaps := recorded.metered.missing_exports:
        advice = "Give all the metrics files, or export cumulative metrics."
        yield _Loss(f"the delta metrics have {counted(gaps, 'gap')}, so totals are low", gaps, advice)


def _numbers(recorded: Recorded) -> Iterator[_Loss]:
    if count := recorded.impossible_numbers:
        words = f"we left out {counted(count, 'impossible number')}, such as a negative or an infinite one"
        yield _Loss(words, count, "Check what has rewritten the files.")


def _untraced(recorded: Recorded) -> Iterator[_Loss]:
    if count := recorded.census.unknown:
        words = f"neither a span nor {OUTCOME_METRIC} says how {counted(count, 'request')} ended"
        yield _Loss(words, count, "Record with this release, and keep that metric.")


def _spans_not_here(recorded: Recorded) -> Iterator[_Loss]:
    """Whatever took them: a collector's queue or filter, a rotated file, or the size cap."""
    sent = recorded.metered.spans_sent
    if (absent := sent - len(recorded.counted_spans)) > 0:
        is_explained = recorded.damage or "recording_cap" in recorded.metered.dropped
        advice = "" if is_explained else "Give all the traces files, and check that the collector drops no span."
        yield _Loss(f"the files lack {counted(absent, 'span')} of the {sent:,} sent", absent, advice)
