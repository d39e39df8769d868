"""What is asked of compile spans in more than one place."""

from collections.abc import Iterable, Sequence

from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.schema import attr, span

_KERNELS = {
    "triton_autotune": "Triton's autotuning of ",
    "cutedsl": "CuTeDSL's ",
    "tilelang": "TileLang's ",
    "flashinfer": "FlashInfer's ",
    "flydsl": "FlyDSL's ",
}


def stage(compile: Span) -> str:
    found = compile.attributes.text(attr.STAGE)
    return found if found in ("warmup", "serving") else "unknown"


def outcome(compile: Span) -> str:
    if compile.name == span.COMPILE_RUNNING:
        return "running"
    return compile.attributes.text(attr.COMPILE_OUTCOME) or "compiled"


def raised_at_limit(compile: Span) -> bool:
    """An older recording has only the error's type."""
    known = compile.attributes
    is_at_limit = attr.COMPILE_LIMIT in known or known.text(attr.ERROR_TYPE) == "FailOnRecompileLimitHit"
    return is_at_limit and outcome(compile) == "failed"


def is_refused(compile: Span) -> bool:
    """At its recompile limit torch compiles nothing, whether it then raises or runs the code as it is."""
    return outcome(compile) == "limit" or raised_at_limit(compile)


def subject(compile: Span) -> str:
    known = compile.attributes
    kind = {"cuda_graph": "a CUDA graph", "vendor": "the model's graph"}.get(known.text(attr.COMPILE_KIND) or "")
    name = function_name(known.text(attr.FUNCTION) or kind or "a function")
    return _KERNELS.get(known.text(attr.COMPILE_KIND) or "", "") + name


def function_name(qualified: str) -> str:
    return qualified.replace(".<locals>", "")


def without_notices_of_finished(compiles: Sequence[Span]) -> list[Span]:
    """A `compile.running` span stands for its compile only if that was never seen to end."""
    finished = {(each.trace_id, each.span_id) for each in compiles if each.name == span.COMPILE}
    kept = (each for each in compiles if each.name == span.COMPILE or (each.trace_id, each.parent_id) not in finished)
    return sorted(kept, key=lambda each: each.start)


def elapsed(spans: Iterable[Span]) -> float:
    """Seconds in which any of them ran: ranks and hosts work side by side, and compiles nest."""
    total = reached = 0
    for each in sorted(spans, key=lambda each: each.start):
        total += max(0, each.end - max(each.start, reached))
        reached = max(reached, each.end)
    return total / 1e9
