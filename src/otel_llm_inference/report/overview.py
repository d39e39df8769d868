"""The run at a glance, in words. What is not known is not mentioned."""

from collections.abc import Iterator

from otel_llm_inference.report import compiles
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import counted, duration, shortened, size
from otel_llm_inference.schema import attr, metric

MOST_LINES = 4
WHEN = {"warmup": "in warm-up", "serving": "after warm-up", "unknown": "with no warm-up marked"}


def sections(recorded: Recorded) -> list[tuple[str, list[str]]]:
    writers = {
        "Engine": engines,
        "Start-up": _startups,
        "KV cache": _pools,
        "Compiles": _compiles,
        "Steps": _steps,
        "Requests": _requests,
    }
    found = []
    for heading, write in writers.items():
        lines = list(dict.fromkeys(write(recorded)))
        if len(lines) > MOST_LINES:
            lines[MOST_LINES:] = [f"and {len(lines) - MOST_LINES:,} more"]
        if lines:
            found.append((heading, lines))
    return found


def engines(recorded: Recorded) -> Iterator[str]:
    for engine in recorded.engines.values():
        name = " ".join(map(shortened, filter(None, [engine.name, engine.version])))
        yield f"{name}, {shortened(engine.model, 120)}"


def _startups(recorded: Recorded) -> Iterator[str]:
    for root, _, seconds_by_work in recorded.startups:
        ending = "not ready after" if attr.ERROR_TYPE in root.attributes else "ready in"
        large = [
            f"{work.replace(': ', ' ')} {duration(seconds)}"
            for work, seconds in seconds_by_work.items()
            if seconds >= root.seconds / 50
        ]
        yield f"{ending} {duration(root.seconds)}: {', '.join(large)}"


def _pools(recorded: Recorded) -> Iterator[str]:
    for engine in recorded.engines.values():
        if not engine.device_blocks:
            continue
        line = counted(engine.device_blocks, "GPU block")
        line += f" of {counted(engine.block_size, 'token')}" if engine.block_size else ""
        if engine.layout and (bytes := engine.layout.attributes.integer(attr.KV_BYTES)):
            line += f", {size(bytes)} a rank"
        yield f"{line}; {counted(engine.host_blocks, 'CPU block')}" if engine.host_blocks else line
        if engine.layout and (shapes := engine.layout.attributes.texts(attr.KV_LAYOUT)):
            yield shortened(", ".join(shapes), 200)


def _compiles(recorded: Recorded) -> Iterator[str]:
    parts = []
    for stage, when in WHEN.items():
        if count := recorded.compile_count(stage):
            spans = recorded.compiles_in(stage)
            parts.append(f"{count:,} {when}" + (f" ({duration(compiles.elapsed(spans))})" if spans else ""))
    yield ", ".join(parts) or "none seen"


def _steps(recorded: Recorded) -> Iterator[str]:
    totals = recorded.totals
    if not recorded.step_count:
        return
    parts = [counted(recorded.step_count, "step")]
    if sized := totals.samples(metric.STEP_REQUESTS):
        parts.append(f"mean batch {totals.sum(metric.STEP_REQUESTS) / sized:,.1f}")
    if timed := totals.samples(metric.STEP_DURATION):
        parts.append(f"mean host time {duration(totals.sum(metric.STEP_DURATION) / timed)}")
    tokens = totals.by(metric.STEP_TOKENS, attr.PHASE) | {"padding": round(totals.sum(metric.PADDING_TOKENS))}
    yield _with_tokens(", ".join(parts), tokens)
    # A pause that is too short to be a stall is lost in the mean.
    if (slowest := max(recorded.steps, key=lambda each: each.seconds, default=None)) and slowest.number is not None:
        work = {"compile": ", with a compile", "prefill": ", with prefill"}.get(slowest.kind, "")
        yield f"the slowest traced: step {slowest.number:,}, {duration(slowest.seconds)}{work}"


def _requests(recorded: Recorded) -> Iterator[str]:
    if count := recorded.request_count:
        line = counted(count, "request")
        line += f", {len(recorded.requests):,} of them traced" if len(recorded.requests) < count else ""
        yield _with_tokens(line, recorded.totals.by(metric.TOKENS, attr.TOKEN_TYPE))


def _with_tokens(line: str, tokens: dict[str, int]) -> str:
    counts = [f"{count:,} {shortened(kind)}" for kind, count in tokens.items() if count]
    return f"{line}; tokens: {', '.join(counts)}" if counts else line
