"""A slow start-up: which work took its time, what that work waited for, and what follows from that."""

from collections import Counter
from collections.abc import Iterator, Mapping

from otel_llm_inference.report.analysis.finding import MAX_LISTED, Finding
from otel_llm_inference.report.model import startup_time, startup_waits
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.startup_time import UNEXPLAINED, Processes, Startup, in_words
from otel_llm_inference.report.model.startup_waits import Wait
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import duration, listed, share, shortened
from otel_llm_inference.schema import attr, span, waits

SLOW_SECONDS = 30
NOTABLE_SHARE = 0.15  # of a start-up for a wait to get advice, and of its own work for it to be listed
_IMPORTS = startup_time.WORK[span.IMPORTS]
_SEE_WATERFALL = "The page's waterfall shows that part for each process."
_KEEP_MODEL_INFO = "vLLM inspects the model in a subprocess when VLLM_CACHE_ROOT is empty: keep that folder."
_LESS_WORK = {
    "compiling": "Keep the compile cache between starts, and warm only the shapes that traffic uses.",
    "warm-up": "Warm fewer or smaller shapes. The page's waterfall has the time of each.",
}
# Where there are no samples, as in an older recording, the usual cause is all that can be offered.
_WITHOUT_SAMPLES = _LESS_WORK | {
    "model load": "Keep the weights on a local disk, downloaded beforehand.",
    "configuration": "This recording does not show what it waited for. The usual causes are the model hub, and an "
    "empty VLLM_CACHE_ROOT.",
    UNEXPLAINED: "That time is in no phase that we see: look at the program's own code before the engine.",
}
# These waits are for something outside the engine, so their cure is the same in any phase.
_FOR_WAIT = {
    waits.HUB_REQUEST: "The model hub is asked about each file, even one that is cached. Once the model is on disk, "
    "set HF_HUB_OFFLINE=1, or give the path of its folder.",
    waits.HUB_DOWNLOAD: "Download the model beforehand, or keep HF_HOME between starts.",
    waits.NETWORK: "See which server that line talks to, and keep a local copy of what it fetches.",
    waits.DISK: "Keep the files that are read there on a faster, local disk.",
    waits.CPU_WAIT: "The engine had to wait for a CPU. Raise the CPU limit, or start fewer engines at once.",
}
_PROFILE = "PYTHONPROFILEIMPORTTIME=1 shows which imports"
_IMPORTS_ADVICE = {
    startup_time.ON_CPU: f"The time went to running the modules' code. {_PROFILE} take it.",
    startup_time.WAITING_FOR_CPU: _FOR_WAIT[waits.CPU_WAIT],
    startup_time.BLOCKED: "It was not short of CPU. It waited for files, or in the program's own code between two "
    f"imports. {_PROFILE} are slow; if all are, keep the packages on a local disk.",
    startup_time.OFF_CPU: f"It mostly waited, for a CPU, for files or in the program's own code. {_PROFILE} are slow.",
}
_NO_BYTECODE_ADVICE = (
    "Python had to compile the modules' source. Put .pyc files in the image, with python -m compileall or uv's "
    "--compile-bytecode."
)


def slow_startup(recorded: Recorded) -> Finding | None:
    slow = [each for each in recorded.startups if each.root.seconds >= SLOW_SECONDS]
    slow = [each for each in slow if attr.ERROR_TYPE not in each.root.attributes]
    if not slow:
        return None
    root, parts, seconds_by_work = slowest = max(slow, key=lambda each: each.root.seconds)
    (largest, seconds), *others = seconds_by_work.items()
    waited = startup_waits.by_work(slowest)
    evidence = [*_imports_evidence(startup_time.imports_of(slowest), Processes(parts))] if largest == _IMPORTS else []
    evidence += _waits_evidence(slowest, waited)
    if rest := [f"{in_words(work)} {duration(time)}" for work, time in others[:4] if time >= root.seconds / 50]:
        evidence.append(f"The other parts: {listed(rest)}.")
    return Finding(
        "slow-startup",
        "note",
        f"Start-up took {duration(root.seconds)}; the largest part was {in_words(largest)}, "
        f"at {duration(seconds)} ({share(seconds, root.seconds)}).",
        evidence,
        _advice(slowest, waited),
        len(slow),
        root.seconds,
    )


def _waits_evidence(startup: Startup, waited: Mapping[str, list[Wait]]) -> Iterator[str]:
    for work, seconds in list(startup.seconds_by_work.items())[:MAX_LISTED]:
        notable = [each for each in waited.get(work, ()) if each.seconds >= NOTABLE_SHARE * seconds]
        if notable and seconds >= startup.root.seconds / 10:
            where = "Between the phases" if work == UNEXPLAINED else f"In {in_words(work)}"
            yield f"{where}: {'; '.join(each.with_place for each in notable[:MAX_LISTED])}."


def _advice(startup: Startup, waited: Mapping[str, list[Wait]]) -> str:
    """For the largest part, and for each outside wait that took much of the whole, the one with most to win first."""
    (largest, seconds), *_ = startup.seconds_by_work.items()
    stakes: dict[str, float] = {}
    for kind, advice in _FOR_WAIT.items():
        lost = sum(each.seconds for found in waited.values() for each in found if each.kind == kind)
        if lost >= NOTABLE_SHARE * startup.root.seconds:
            stakes[advice] = lost
    found = waited.get(largest, [])
    unseen = seconds - sum(each.seconds for each in found)
    if largest == _IMPORTS:
        advice, lost = _imports_advice(startup_time.imports_of(startup)), seconds
        stakes = {other: each for other, each in stakes.items() if other not in advice}
    elif found and found[0].seconds >= unseen:
        advice, lost = _for_work(largest.partition(":")[0], found[0]), found[0].seconds
    else:
        advice, lost = _WITHOUT_SAMPLES.get(largest.partition(":")[0], _SEE_WATERFALL), unseen
    stakes.setdefault(advice, lost)
    return " ".join(sorted(stakes, key=stakes.__getitem__, reverse=True))


def _for_work(work: str, wait: Wait) -> str:
    if advice := _FOR_WAIT.get(wait.kind) or _LESS_WORK.get(work):
        return advice
    if wait.kind == waits.SUBPROCESS and "vllm/model_executor/models/registry.py" in wait.place:
        return _KEEP_MODEL_INFO
    if wait.kind == waits.PEER:
        return f"It waited for other ranks, so look at the one that came last. {_SEE_WATERFALL}"
    if wait.kind == waits.CPU:
        return "It was computing, so a faster disk or network would not help. See what that line does."
    return "See what that line waits for."


def _imports_evidence(imports: list[Span], processes: Processes) -> Iterator[str]:
    for each in imports[:MAX_LISTED]:
        name = processes.name(each) if processes.are_several else None
        line = f"{name[0].upper()}{name[1:]}: imports took" if name else "The imports took"
        states, missing = (
            startup_time.imports_in_words(each),
            each.attributes.number(attr.IMPORTS_WITHOUT_BYTECODE) or 0,
        )
        if name or states:
            line += f" {duration(each.seconds)}{f' ({states})' if states else ''}"
            yield line + (f"; {share(missing, 1)} of the modules had no .pyc file." if missing >= 0.05 else ".")
        pause = each.attributes.number(attr.IMPORTS_PAUSE_SECONDS) or 0
        if (place := each.attributes.text(attr.IMPORTS_PAUSE_PLACE)) and pause >= NOTABLE_SHARE * each.seconds:
            yield f"Of that, {duration(pause)} passed {shortened(place, 300)}."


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
