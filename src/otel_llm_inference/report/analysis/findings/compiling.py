"""What else goes wrong in compiling: code left to run eagerly, and recompiles."""

from otel_llm_inference.report.analysis.finding import MAX_LISTED, Finding
from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, listed, shortened
from otel_llm_inference.schema import attr, compile_cause


def eager_fallbacks(recorded: Recorded) -> Finding | None:
    first: dict[str, dict[str, Span]] = {"limit": {}, "eager": {}}
    for each in recorded.compiles:
        if compiles.outcome(each) in first:
            first[compiles.outcome(each)].setdefault(compiles.subject(each), each)
    if at_limit := recorded.incidents.functions_at_limit:
        return _at_limit(at_limit, list(first["limit"].values()))
    if not first["eager"]:
        return None
    # torch skips wrappers and small helpers as a matter of course, whereas the limit is always a loss.
    return Finding(
        "eager-fallback",
        "note",
        f"torch gave up compiling {listed(first['eager'], 3)}, which therefore ran uncompiled.",
        [_where_and_why(each) for each in first["eager"].values()][:MAX_LISTED],
        "If that code is on the hot path, run with TORCH_LOGS=graph_breaks to see what torch cannot trace.",
        len(first["eager"]),
    )


def _how_to_spare(spans: list[Span]) -> str:
    """By the cause that took the longest."""
    sizes = [each for each in spans if compile_cause.is_for_a_size(each.attributes)]
    others = [each for each in spans if not compile_cause.is_for_a_size(each.attributes)]
    if not others or compiles.elapsed(sizes) > compiles.elapsed(others):
        return "Pad inputs to fewer shapes or mark the changing dimension dynamic"
    if compile_cause.changes(max(others, key=lambda each: each.seconds).attributes):
        return "It is compiled again for each change in its arguments. Keep their types and constants the same"
    return "It is compiled again for each value that the guard tests. Move that value out of the compiled code"


def _at_limit(names: list[str], spans: list[Span]) -> Finding:
    return Finding(
        "eager-fallback",
        "warning",
        f"{listed(names, 3)} hit torch's recompile limit: each new variant now runs uncompiled.",
        [_where_and_why(each) for each in spans[:MAX_LISTED]],
        _advice_at_limit(spans),
        len(names),
    )


def raised_at_limit(recorded: Recorded) -> Finding | None:
    refused = list(filter(compiles.raised_at_limit, recorded.compiles))
    if not refused:
        return None
    first = {compiles.subject(each): each for each in reversed(refused)}
    limit = refused[0].attributes.text(attr.COMPILE_LIMIT)
    return Finding(
        "recompile-limit",
        "error",
        f"{listed(first, 3)} hit torch's recompile limit{f' ({shortened(limit)})' if limit else ''}, and "
        f"{counted(len(refused), 'call')} raised: fullgraph=True or fail_on_recompile_limit_hit forbids running it "
        "uncompiled.",
        [_where_and_why(each) for each in first.values()][:MAX_LISTED],
        _advice_at_limit(refused),
        len(refused),
    )


def _advice_at_limit(spans: list[Span]) -> str:
    """torch has two limits, and raising the other would not help."""
    limit = next(filter(None, (each.attributes.text(attr.COMPILE_LIMIT) for each in spans)), "recompile_limit")
    return f"{_how_to_spare(spans)}, or raise torch._dynamo.config.{shortened(limit.partition('=')[0])}."


def _where_and_why(compile: Span) -> str:
    known, line = compile.attributes, shortened(compiles.subject(compile))
    if file := known.text(attr.FILE):
        line += f" ({shortened(file, 120)}:{known.integer(attr.LINE) or '?'})"
    if (step := known.integer(attr.STEP_NUMBER)) is not None:
        line += f", in step {step:,}"
    if differences := compile_cause.differences(known):
        return f"{line}; {differences[0]}"
    breaks = known.texts(attr.GRAPH_BREAKS)
    return f"{line}; a graph break at {shortened(breaks[0], 160)}" if breaks else line


def recompiles(recorded: Recorded) -> Finding | None:
    """With no warm-up to tell early from late, a function's second compile is the one that was not planned."""
    again = [each for each in recorded.compiles_in("unknown") if each.attributes.text(attr.COMPILE_REASON)]
    again = [each for each in again if compiles.outcome(each) != "eager" and not compiles.is_refused(each)]
    if not again:
        return None
    seconds, names = compiles.elapsed(again), dict.fromkeys(map(compiles.subject, again))
    return Finding(
        "recompile",
        "warning",
        f"{counted(len(again), 'recompile')} of {listed(names, 3)} took {duration(seconds)}.",
        [_where_and_why(each) for each in sorted(again, key=lambda each: -each.seconds)[:MAX_LISTED]],
        f"{_how_to_spare(again)}. This program marks no warm-up, so these may be a part of one.",
        len(again),
        seconds,
    )
