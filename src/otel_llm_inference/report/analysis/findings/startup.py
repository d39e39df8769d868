"""Start-up: whether it ended, where its time went, and how well warm-up fitted the traffic."""

from collections import Counter
from collections.abc import Iterator

from otel_llm_inference.report.analysis.finding import MAX_LISTED, Finding
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model import startup_time
from otel_llm_inference.report.model.figures.metered import ReachedGap
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.startup_time import Processes
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, listed, share, shortened
from otel_llm_inference.schema import attr, span

SLOW_SECONDS = 30
_ADVICE = {
    "compiling": "Keep the compile cache between starts, and warm only the shapes that traffic uses.",
    "model load": "Keep the weights on a local disk, downloaded beforehand.",
    "warm-up": "Warm fewer or smaller shapes. The page's waterfall has the time of each.",
    "configuration": "vLLM inspects the model in a subprocess when VLLM_CACHE_ROOT is empty: keep that folder.",
    startup_time.UNEXPLAINED: "That time is in no phase that we see: look at the program's own code before the engine.",
}
_PROFILE = "PYTHONPROFILEIMPORTTIME=1 shows which imports"
_IMPORTS_ADVICE = {
    startup_time.ON_CPU: f"The time went to running the modules' code. {_PROFILE} take it.",
    startup_time.WAITING_FOR_CPU: "It was ready to run and had no CPU. Raise the CPU limit, or start fewer at once.",
    startup_time.BLOCKED: "It was not short of CPU. It waited for files, or in the program's own code between two "
    f"imports. {_PROFILE} are slow; if all are, keep the packages on a local disk.",
    startup_time.OFF_CPU: f"It mostly waited, for a CPU, for files or in the program's own code. {_PROFILE} are slow.",
}
_NO_BYTECODE_ADVICE = (
    "Python compiled source. Put .pyc files in the image: python -m compileall, or uv's --compile-bytecode."
)


def failed_startups(recorded: Recorded) -> Finding | None:
    failed = [each for each in recorded.startups if each.root.attributes.text(attr.ERROR_TYPE)]
    if failed:
        root, parts, _ = failed[-1]
        error = shortened(root.attributes[attr.ERROR_TYPE])
        cause = "the process ended" if error == "unfinished" else f"it raised {error}"
        summary = f"The engine never became ready: after {duration(root.seconds)} {cause}."
        evidence = [shortened(root.message, 300)] if root.message and error != "unfinished" else []
        seconds = root.seconds
    else:
        parts, evidence, seconds = recorded.spans(*startup_time.WORK), [], None
        has_begun = any(each.name not in (span.COMPILE, span.WARMUP, span.WARMUP_PHASE) for each in parts)
        if not has_begun or recorded.startups or recorded.has_work:
            return None
        summary = "The engine had not become ready when the recording ended."
    if broken := [each for each in parts if each.attributes.text(attr.ERROR_TYPE)]:
        evidence.append(f"It was in: {_with_process(max(broken, key=lambda each: each.start), parts)}.")
    elif parts:
        evidence.append(f"The last part to end: {_with_process(max(parts, key=lambda each: each.end), parts)}.")
    advice = "Read the engine's own log from that point. The page's waterfall shows how far start-up got."
    return Finding("failed-startup", "error", summary, evidence, advice, len(failed) or 1, seconds)


def _with_process(part: Span, parts: list[Span]) -> str:
    processes, label = Processes(parts), startup_time.label(part)
    return f"{label} ({name})" if processes.are_several and (name := processes.name(part)) else label


def slow_startup(recorded: Recorded) -> Finding | None:
    slow = [each for each in recorded.startups if each.root.seconds >= SLOW_SECONDS]
    slow = [each for each in slow if attr.ERROR_TYPE not in each.root.attributes]
    if not slow:
        return None
    root, parts, seconds_by_work = slowest = max(slow, key=lambda each: each.root.seconds)
    (largest, seconds), *others = seconds_by_work.items()
    rest = [f"{work} {duration(time)}" for work, time in others[:4] if time >= root.seconds / 50]
    evidence = [f"Then {listed(rest)}."] if rest else []
    advice = _ADVICE.get(largest.partition(":")[0], "The page's waterfall shows that part for each process.")
    if largest == startup_time.WORK[span.IMPORTS]:
        imports = startup_time.imports_of(slowest)
        evidence, advice = [*_imports_evidence(imports, Processes(parts)), *evidence], _imports_advice(imports)
    return Finding(
        "slow-startup",
        "note",
        f"Start-up took {duration(root.seconds)}; the largest part was {largest.replace(': ', ' for ')}, "
        f"at {duration(seconds)} ({share(seconds, root.seconds)}).",
        evidence,
        advice,
        len(slow),
        root.seconds,
    )


def _imports_evidence(imports: list[Span], processes: Processes) -> Iterator[str]:
    for each in imports[:MAX_LISTED]:
        name = processes.name(each) if processes.are_several else None
        line = f"{name[0].upper()}{name[1:]}: imports took" if name else "They took"
        states, missing = (
            startup_time.imports_in_words(each),
            each.attributes.number(attr.IMPORTS_WITHOUT_BYTECODE) or 0,
        )
        if name or states:
            line += f" {duration(each.seconds)}{f' ({states})' if states else ''}"
            yield line + (f"; {share(missing, 1)} of the modules had no .pyc file." if missing >= 0.05 else ".")


def _imports_advice(imports: list[Span]) -> str:
    states = sum(map(startup_time.import_states, imports), Counter[str]())
    if not states:
        return f"This recording does not tell CPU time from waiting. {_PROFILE} are slow."
    [(state, _)] = states.most_common(1)
    was_compiled = any((each.attributes.number(attr.IMPORTS_WITHOUT_BYTECODE) or 0) >= 0.25 for each in imports)
    if was_compiled and state == startup_time.ON_CPU:
        return _NO_BYTECODE_ADVICE
    # Less to compile is less to wait for a CPU for.
    also = f" {_NO_BYTECODE_ADVICE}" if was_compiled and state == startup_time.WAITING_FOR_CPU else ""
    return _IMPORTS_ADVICE[state] + also


def warmup_gaps(recorded: Recorded) -> Finding | None:
    """Stock engines leave a gap above batches that few servers ever see, so only one that was reached counts."""
    if not (gaps := recorded.metered.reached_gaps):
        return None
    worst, flags = gaps[0], Flags(recorded)
    return Finding(
        "warmup-gap",
        "warning",
        f"{_reached(worst)}.",
        [f"Also, {_reached(each)}." for each in gaps[1:6]],
        f"Raise the largest bucket{flags.graphs(worst.family, worst.dimension)}, or run fewer requests at "
        f"once{flags.slots()}. A step beyond the buckets compiles while requests wait, or runs without its graph.",
        len(gaps),
    )


def _reached(gap: ReachedGap) -> str:
    steps = f"{counted(gap.beyond, 'step')} fell in" if gap.beyond else f"{counted(gap.near, 'step')} came near"
    return f"{steps} a gap in warm-up: {shortened(gap.words, 200)}"


def unused_buckets(recorded: Recorded) -> Finding | None:
    counts = recorded.metered.buckets_by_state
    if not counts["unused"] or not recorded.step_count:
        return None
    costs = recorded.metered.unused_buckets
    seconds = sum(each.seconds for each in costs)
    dearest = [f"{each.family} {each.shape} ({duration(each.seconds)})" for each in costs if each.shape != attr.OTHER]
    return Finding(
        "unused-bucket",
        "note",
        f"{counts['unused']:,} of {counted(counts['warmed'], 'warmed bucket')} went unused in "
        f"{counted(recorded.step_count, 'step')}, and cost {duration(seconds)} of start-up.",
        [f"The costliest: {listed(dearest[:3])}."] if dearest else [],
        "If this traffic is typical, take them out of warm-up. Keep the largest of each kind, to pad up to.",
        counts["unused"],
        seconds,
    )
