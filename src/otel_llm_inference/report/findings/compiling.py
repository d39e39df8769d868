"""What else goes wrong in compiling: code left to run eagerly, recompiles, and a cold compile cache."""

from otel_llm_inference.report import compiles
from otel_llm_inference.report.findings.finding import Finding, Severity
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, listed, shortened
from otel_llm_inference.schema import attr, metric

MOST_LISTED = 3


def eager_fallbacks(recorded: Recorded) -> Finding | None:
    first: dict[str, dict[str, Span]] = {"limit": {}, "eager": {}}
    for each in recorded.compiles:
        if compiles.outcome(each) in first:
            first[compiles.outcome(each)].setdefault(compiles.subject(each), each)
    at_limit = list(dict.fromkeys([*first["limit"], *recorded.totals.by(metric.EAGER_FALLBACK, attr.FUNCTION)]))
    given_up = [name for name in first["eager"] if name not in at_limit]
    if not at_limit and not given_up:
        return None
    evidence = [_where_and_why(each) for each in [*first["limit"].values(), *first["eager"].values()][:MOST_LISTED]]
    if at_limit:
        summary = (
            f"{listed(at_limit, 3)} hit torch's recompile limit, so every new shape now runs uncompiled, silently."
        )
        advice = (
            "Pad inputs to fewer shapes or mark the changing dimension dynamic. "
            "If all of the shapes are meant, raise torch._dynamo.config.recompile_limit."
        )
        if given_up:
            evidence.append(f"torch also gave up on {listed(given_up, 3)}.")
    else:
        summary = f"torch gave up compiling {listed(given_up, 3)}, which therefore ran uncompiled."
        advice = "If that code is on the hot path, run with TORCH_LOGS=graph_breaks to see what torch cannot trace."
    # torch skips small helpers as a matter of course, whereas the limit is always a loss.
    severity: Severity = "warning" if at_limit else "note"
    return Finding("eager-fallback", severity, summary, evidence, advice, len(at_limit) + len(given_up))


def _where_and_why(compile: Span) -> str:
    known, line = compile.attributes, shortened(compiles.subject(compile))
    if file := known.text(attr.FILE):
        line += f" ({shortened(file, 120)}:{known.integer(attr.LINE) or '?'})"
    if (step := known.integer(attr.STEP_NUMBER)) is not None:
        line += f", in step {step:,}"
    why = known.text(attr.COMPILE_REASON) or next(iter(known.texts(attr.GRAPH_BREAKS)), None)
    return f"{line}: {shortened(why.splitlines()[0], 160)}" if why else line


def recompiles(recorded: Recorded) -> Finding | None:
    """With no warm-up to tell early from late, a function's second compile is the one that was not planned."""
    again = [each for each in recorded.compiles_in("unknown") if each.attributes.text(attr.COMPILE_REASON)]
    if not again:
        return None
    seconds, names = compiles.elapsed(again), dict.fromkeys(map(compiles.subject, again))
    return Finding(
        "recompile",
        "warning",
        f"{counted(len(again), 'recompile')} of {listed(names, 3)} took {duration(seconds)}.",
        [_where_and_why(each) for each in sorted(again, key=lambda each: -each.seconds)[:MOST_LISTED]],
        "Pad inputs to a few shapes, or mark the changing dimension dynamic. "
        "This program marks no warm-up, so these may be a part of one.",
        len(again),
        seconds,
    )


def cache_misses(recorded: Recorded) -> Finding | None:
    asked = [each for each in recorded.compiles if each.attributes.text(attr.COMPILE_CACHE)]
    missed = [each for each in asked if each.attributes[attr.COMPILE_CACHE] == "miss"]
    if not missed:
        return None
    seconds = compiles.elapsed(missed)
    slowest = sorted(missed, key=lambda each: -each.seconds)[:MOST_LISTED]
    is_cold = len(missed) == len(asked)
    which = counted(len(missed), "compile") if is_cold else f"{len(missed):,} of {counted(len(asked), 'compile')}"
    return Finding(
        "compile-cache-miss",
        "note",
        f"{which} missed the compile cache and took {duration(seconds)}.",
        [f"{duration(each.seconds)} for {shortened(compiles.subject(each))}." for each in slowest],
        f"{'A first start always misses. ' * is_cold}Keep the cache folders between starts (TORCHINDUCTOR_CACHE_DIR, "
        "TRITON_CACHE_DIR, and VLLM_CACHE_ROOT for vLLM). If they are kept, the model, a flag or a version changed.",
        len(missed),
        seconds,
    )
