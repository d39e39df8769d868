"""Crashes, stalls and requests that did not succeed."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator

from otel_llm_inference.report.findings.finding import Finding, Severity
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.telemetry import EngineKey, Span
from otel_llm_inference.report.wording import counted, duration, listed, shortened
from otel_llm_inference.schema import attr, metric, span

_NO_SPAN = "Only the metrics show it. Include the traces in the report to see where."
_HOOK_FILE = "otel_llm_inference/patching/hook.py"
_FRAME = re.compile(r'File "(.{1,500}?)", line (\d{1,9}) in (\S+)')


def _in_step(found: Span) -> str:
    step = found.attributes.integer(attr.STEP_NUMBER)
    return "" if step is None else f" in step {step:,}"


def _batch(found: Span) -> int:
    known = found.attributes
    named = len(known.texts(attr.REQUEST_IDS)) + (known.integer(attr.REQUEST_IDS_OMITTED) or 0)
    return named or known.integer(attr.BATCH_SIZE) or 0


def _circumstances(found: Span) -> Iterator[str]:
    if ranks := found.attributes.integers(attr.RANKS_NOT_RETURNED):
        yield f"{'Ranks' if len(ranks) > 1 else 'Rank'} {listed(ranks)} had not returned from the step."
    if ids := found.attributes.texts(attr.REQUEST_IDS):
        yield f"Requests: {listed(ids[:4], last=', ')}{', ...' if _batch(found) > 4 else '.'}"


def _black_box(found: Span) -> str | None:
    path = found.attributes.text(attr.BLACKBOX_PATH)
    return path and f"For its last steps, run on the engine's host: otel-llm-inference blackbox {shlex.quote(path)}"


def crashes(recorded: Recorded) -> Finding | None:
    crashed = recorded.spans(span.CRASH)
    count = max(len(crashed), round(recorded.totals.sum(metric.CRASHES)))
    if not crashed:
        return (
            Finding("crash", "error", f"The engine crashed {counted(count, 'time')}.", [], _NO_SPAN, count)
            if count
            else None
        )
    first = crashed[0]
    pid, error = first.attributes.integer(attr.PID), first.attributes.text(attr.ERROR_TYPE)
    summary = f"The engine crashed{_in_step(first)}"
    summary += f", with {counted(_batch(first), 'request')} in the batch" if _batch(first) else ""
    if error == "killed":
        how, advice = (
            "was killed, aborted or hit a segmentation fault",
            "Check the kernel's log for an out-of-memory kill.",
        )
    else:
        how, advice = (
            f"failed with {shortened(error or 'an error')}",
            "The traceback is at the end of the engine's log.",
        )
    summary += f": {f'process {pid}' if pid else 'a process'} {how}."
    evidence = [*_circumstances(first), *[f"That is the first of {count:,} crashes."] * (count > 1)]
    return Finding("crash", "error", summary, evidence, " ".join(filter(None, [advice, _black_box(first)])), count)


def stalls(recorded: Recorded) -> Finding | None:
    notices: defaultdict[tuple[EngineKey, int], list[Span]] = defaultdict(list)
    for each in recorded.spans(span.STALL):  # one while it is stuck, and a longer one if it recovers
        notices[each.engine, each.start].append(each)
    count = max(len(notices), round(recorded.totals.sum(metric.STALLS)))
    if not notices:
        return (
            Finding("stall", "error", f"The engine was stuck {counted(count, 'time')}.", [], _NO_SPAN, count)
            if count
            else None
        )
    worst = max(notices.values(), key=lambda spans: (not _has_recovered(spans[-1]), spans[-1].seconds))
    first, last, known = worst[0], worst[-1], worst[0].attributes
    time = duration(last.seconds) if _has_recovered(last) else f"at least {duration(last.seconds)}"
    stack = known.text(attr.STACKTRACE)
    if known.text(attr.STALL_KIND) == "starved":
        summary = f"The scheduler ran nothing for {time} while requests waited"
        evidence, advice = _why_starved(first)
    else:
        summary = f"The engine was stuck{_in_step(first)} for {time}"
        summary += f", holding up {counted(_batch(first), 'request')}" if _batch(first) else ""
        evidence = [*_innermost_frame(stack or "")]
        advice = "See where the stack waits. If it is in a collective, another rank has died or is out of step."
    summary += ", and then went on." if _has_recovered(last) else ", and did not recover."
    evidence += [*_circumstances(first), *[f"That is the worst of {count:,} stalls."] * (count > 1)]
    seconds = sum(spans[-1].seconds for spans in notices.values())
    advice = " ".join(filter(None, [advice, _black_box(first)]))
    return Finding("stall", "error", summary, evidence, advice, count, seconds, stack)


def _has_recovered(stall: Span) -> bool:
    return stall.attributes.get(attr.STALL_RECOVERED) is True


def _innermost_frame(stacks: str) -> Iterator[str]:
    """Of all the threads that faulthandler lists, the one in the step is the first with a hook of ours on it."""
    thread = next((each for each in re.split(r"\n(?=Thread |Current thread )", stacks) if _HOOK_FILE in each), "")
    if frame := _FRAME.search(thread):
        yield f"It waits in {shortened(frame[3])} ({'/'.join(frame[1].split('/')[-3:])}:{frame[2]})."


def _why_starved(stall: Span) -> tuple[list[str], str]:
    known = stall.attributes
    needed, free = known.integer(attr.BLOCKS_NEEDED), known.integer(attr.BLOCKS_FREE)
    advice = "Look for a KV transfer that never ends, or a scheduler that was left paused."
    if needed is None or free is None:
        return [], advice
    oldest = shortened(known.text(attr.REQUEST_ID) or "?")
    if needed > free:
        advice = "That request does not fit. Grow the KV cache, lower the longest request allowed, or look for a leak."
    return [f"The oldest request, {oldest}, needs {counted(needed, 'more block')}; free: {free:,}."], advice


def failed_requests(recorded: Recorded) -> Finding | None:
    failed = [each for each in recorded.requests if each.error_type]
    errors = Counter(each.error_type or "" for each in failed)
    errors |= Counter(recorded.totals.by(metric.REQUEST_DURATION, attr.ERROR_TYPE))
    if not errors:
        return None
    of_all = f"{errors.total():,} of {counted(max(recorded.request_count, errors.total()), 'request')}"
    evidence = [f"Among them: {listed(each.id for each in failed[:3])}."] if failed else []
    if errors.keys() == {"unfinished"}:
        summary = f"{of_all} had not finished when the engine's process ended."
        advice = "That is expected if it was stopped under load. If not, read the end of its log."
        return Finding("failed-request", "warning", summary, evidence, advice, errors.total())
    kinds = listed(f"{count:,} with {shortened(kind, 40)}" for kind, count in errors.most_common())
    severity: Severity = "error" if "engine_error" in errors else "warning"
    advice = "Search the engine's log for those ids."
    return Finding("failed-request", severity, f"{of_all} failed: {kinds}.", evidence, advice, errors.total())
