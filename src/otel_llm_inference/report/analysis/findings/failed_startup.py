"""A start-up that failed or never ended, with its first real error."""

from collections.abc import Iterator

from otel_llm_inference.report.analysis.finding import MAX_LISTED, Finding, Severity
from otel_llm_inference.report.analysis.findings.slow_startup import SLOW_SECONDS
from otel_llm_inference.report.model import startup_time, startup_waits
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.startup_time import Processes, Startup
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import duration, shortened
from otel_llm_inference.schema import attr, outcomes, span

_READ_LOG = "Read the engine's own log from that point. The page's waterfall shows how far start-up got."
_WAS_CUT_SHORT = "unfinished", "SystemExit"
_TERMINATED = "terminated"  # vLLM turns SIGTERM into a KeyboardInterrupt with this message


def failed_startups(recorded: Recorded) -> Finding | None:
    if failed := [each for each in recorded.startups if each.root.attributes.text(attr.ERROR_TYPE)]:
        broken = [each for each in failed if each.root.attributes[attr.ERROR_TYPE] != outcomes.STOPPED]
        ready = [each.root for each in recorded.startups if attr.ERROR_TYPE not in each.root.attributes]
        lasting = [each for each in broken if not _was_retried(each.root, ready)]
        chosen = lasting or broken or failed
        found = _failed(chosen, is_retried=not lasting) if broken else _stopped(chosen)
        found.evidence.extend(["A later start-up succeeded."] * any(each.end > chosen[-1].root.end for each in ready))
        return found
    parts = recorded.spans(*startup_time.WORK)
    has_begun = any(each.name not in (span.COMPILE, span.WARMUP, span.WARMUP_PHASE) for each in parts)
    if not has_begun or recorded.startups or recorded.has_work:
        return None
    summary = "The engine had not become ready when the recording ended."
    return Finding("failed-startup", "error", summary, [*_how_far(parts, None)], _READ_LOG, 1)


def _was_retried(failed: Span, ready: list[Span]) -> bool:
    """The program caught the error, and went on to start an engine."""
    return any(each.launch == failed.launch and each.start >= failed.end for each in ready)


def _stopped(stopped: list[Startup]) -> Finding:
    """Whoever presses Ctrl-C knows why. A SIGTERM that comes late, or again and again, is more likely a probe's."""
    terminated = [each for each in stopped if each.root.message == _TERMINATED]
    root, parts, _ = startup = (terminated or stopped)[-1]
    is_suspect = len(terminated) > 1 or any(each.root.seconds >= SLOW_SECONDS for each in terminated)
    summary = f"Start-up was stopped by {'SIGTERM' if terminated else 'Ctrl-C'} after {duration(root.seconds)}."
    evidence = [*_how_far(parts, None), *_longest_wait(startup)]
    evidence += [f"{len(stopped):,} start-ups were stopped before they were ready."] * (len(stopped) > 1)
    advice = "If it was stopped for being slow, the page's waterfall shows where the time went."
    advice += " If a probe or a supervisor sent the signal, let that wait longer." * bool(terminated)
    severity: Severity = "warning" if is_suspect else "note"
    return Finding("failed-startup", severity, summary, evidence, advice, len(stopped), root.seconds)


def _failed(failed: list[Startup], is_retried: bool) -> Finding:
    root, parts, _ = startup = failed[-1]
    error, pid = shortened(root.attributes[attr.ERROR_TYPE]), root.attributes.integer(attr.PID)
    processes = Processes([*parts, root])
    name = processes.name(root) if pid is not None and processes.are_several else None
    who = "it" if name is None else name if name.startswith("process") else f"the {name}"
    evidence, advice = [*_error(root)], _READ_LOG
    if error == "unfinished":
        cause, evidence = "the process ended", []
    elif error == "killed":
        cause, evidence = f"{who} was killed, aborted or hit a segmentation fault", []
        advice = "Check the kernel's log for an out-of-memory kill, and the container's memory limit."
    else:
        cause = f"{who} raised {error}"
        if pid is not None:
            advice = "Fix what that error says."
            advice += f" Any traceback is in the log of process {pid}; later errors follow from it." * bool(name)
    evidence += _how_far(parts, pid)
    if error in _WAS_CUT_SHORT:
        evidence += _longest_wait(startup)
    evidence += _earlier([each.root for each in failed])
    what = "A start-up failed, and the program went on" if is_retried else "The engine never became ready"
    summary = f"{what}: after {duration(root.seconds)} {cause}."
    severity: Severity = "note" if is_retried else "error"
    return Finding("failed-startup", severity, summary, evidence, advice, len(failed), root.seconds)


def _error(root: Span) -> Iterator[str]:
    known = root.attributes
    if root.message and root.message != known[attr.ERROR_TYPE]:
        yield _in_one_line(root.message)
    if caused_by := known.text(attr.STARTUP_CAUSED_BY):
        yield f"It was raised from {_in_one_line(caused_by, 300)}"
    if (file := known.text(attr.FILE)) and (function := known.text(attr.FUNCTION)):
        yield f"It came from {shortened(function, 80)} ({shortened(file, 160)}:{known.integer(attr.LINE)})."


def _earlier(roots: list[Span]) -> Iterator[str]:
    *earlier, last = ((shortened(each.attributes[attr.ERROR_TYPE]), each.message) for each in roots)
    if earlier:
        yield f"That is the last of {len(roots):,} start-ups that failed."
    for error, message in [each for each in dict.fromkeys(earlier) if each != last][:MAX_LISTED]:
        yield f"An earlier one: {error}: {_in_one_line(message, 200)}"


def _in_one_line(message: str, most: int = 600) -> str:
    return shortened(" ".join(message.split()), most)


def _how_far(parts: list[Span], pid: int | None) -> Iterator[str]:
    """`pid` is the process that failed first, if that is known. The others' parts were only cut short by it."""
    own = [each for each in parts if pid in (None, each.attributes.integer(attr.PID))]
    if broken := [each for each in own if each.attributes.text(attr.ERROR_TYPE)]:
        yield f"It was in: {_with_process(max(broken, key=lambda each: each.start), parts)}."
    elif parts:
        yield f"The last part to end: {_with_process(max(parts, key=lambda each: each.end), parts)}."


def _longest_wait(startup: Startup) -> Iterator[str]:
    """Whoever stops a start-up, such as a probe, usually does so because it is slow."""
    found = [each for work in startup_waits.by_work(startup).values() for each in work]
    if found and (longest := max(found, key=lambda each: each.seconds)).seconds >= startup.root.seconds / 4:
        yield f"By then it had spent {longest.with_place}."


def _with_process(part: Span, parts: list[Span]) -> str:
    processes, label = Processes(parts), startup_time.label(part)
    return f"{label} ({name})" if processes.are_several and (name := processes.name(part)) else label
