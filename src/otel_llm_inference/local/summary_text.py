"""A summary's sections, in words. What is not known is not mentioned."""

from collections.abc import Iterator

from otel_llm_inference.local.startup_time import UNEXPLAINED
from otel_llm_inference.local.summary import MOST_LISTED, STAGES, Layout, Summary
from otel_llm_inference.local.telemetry import Span
from otel_llm_inference.local.wording import Section, counted, duration, shortened, size
from otel_llm_inference.schema import attr, metric, registry

_SMALLEST_SHARE = 0.01
_SHAPES_CHARACTERS = 200
_ID_CHARACTERS = 60
_WHEN = {"warmup": "in warm-up", "serving": "after warm-up", "unknown": "at an unknown stage"}
_UNCOMPILED = {"eager": "fell back to eager", "failed": "failed"}
_DROPPED = {
    "overrun": ("fact", "overwritten in a journal: raise OTEL_LLM_INFERENCE_JOURNAL_MEGABYTES"),
    "error": ("fact", "that the reporter failed on"),
    "rate_cap": ("span", "over the rate cap; the metrics still count them"),
    "queue_full": ("span", "that found the queue full: raise OTEL_BSP_MAX_QUEUE_SIZE"),
    "export_failed": ("span", "whose export failed"),
    "request_lost": ("request", "whose end was never seen"),
}


def sections(summary: Summary) -> list[Section]:
    return [
        ("Engine", _engines(summary)),
        ("Start-up", _startups(summary)),
        ("KV cache", _layouts(summary)),
        ("Compiles", _compiles(summary)),
        ("Steps", _steps(summary)),
        ("Requests", _requests(summary)),
        ("Hooks", _hooks(summary)),
        ("Dropped", _dropped(summary)),
        ("Caution", _cautions(summary)),
    ]


def _engines(summary: Summary) -> Iterator[str]:
    for engine in summary.engines.values:
        version = summary.engine_versions.get(engine)
        yield f"{engine.name} {version}, {engine.model}" if version else f"{engine.name}, {engine.model}"
    if summary.engines.has_more:
        yield "and others"


def _startups(summary: Summary) -> Iterator[str]:
    listed = summary.startup_time.startups()[:MOST_LISTED]
    for root, seconds_by_work in listed:
        error, model = root.attributes.text(attr.ERROR_TYPE), root.attributes.text(attr.MODEL)
        ending = f"not ready after {duration(root.seconds)}: {error}" if error else f"ready in {duration(root.seconds)}"
        yield f"{ending} ({model})" if model and len(listed) > 1 else ending
        large = {
            work: seconds
            for work, seconds in seconds_by_work.items()
            if work != UNEXPLAINED and seconds >= root.seconds * _SMALLEST_SHARE
        }
        rest = sum(seconds for work, seconds in seconds_by_work.items() if work not in large)
        if large and rest:
            large[UNEXPLAINED] = rest
        for work, seconds in large.items():
            yield f"{duration(seconds):>9} {seconds / root.seconds:>4.0%}  {work}"
    if more := summary.startup_time.count - len(listed):
        yield f"and {more:,} more"


def _layouts(summary: Summary) -> Iterator[str]:
    for layout in summary.layouts.values:
        yield _capacity(layout)
        if layout.shapes:
            yield f"  {_shapes(layout.shapes)}"
    if summary.layouts.has_more:
        yield "and other layouts"


def _capacity(layout: Layout) -> str:
    of_tokens = f" of {counted(layout.block_size, 'token')}" if layout.block_size else ""
    parts = [
        layout.blocks and counted(layout.blocks, "block") + of_tokens,
        layout.groups and counted(layout.groups, "group"),
        layout.bytes and f"{size(layout.bytes)} a rank",
    ]
    return ", ".join(part for part in parts if part) or "size unknown"


def _shapes(shapes: tuple[str, ...]) -> str:
    return shortened(", ".join(shapes), _SHAPES_CHARACTERS)


def _compiles(summary: Summary) -> Iterator[str]:
    if not summary.compiles:
        if summary.engines.values:
            yield "none seen"
        return
    parts = [
        f"{summary.compiles[stage]:,} {_WHEN[stage]} ({duration(summary.compile_seconds[stage])})"
        for stage in STAGES
        if summary.compiles[stage]
    ]
    if summary.compiles.keys() == {"warmup"}:
        parts.append(f"none {_WHEN['serving']}")
    yield "; ".join([", ".join(parts), *(f"{n:,} {_UNCOMPILED[how]}" for how, n in summary.uncompiled.items())])
    for compile in sorted(summary.slowest_late_compiles, key=lambda each: each.start):
        yield f"  {_late_compile(compile)}"
    if more := summary.compiles["serving"] - len(summary.slowest_late_compiles):
        yield f"  and {more:,} more, none slower"


def _late_compile(compile: Span) -> str:
    found = compile.attributes
    line = f"late: {duration(compile.seconds)}"
    if function := found.text(attr.FUNCTION):
        line += f" for {function}"
    if (step := found.integer(attr.STEP_NUMBER)) is not None:
        line += f" in step {step:,}"
    if waiting := len(found.texts(attr.REQUEST_IDS)) + (found.integer(attr.REQUEST_IDS_OMITTED) or 0):
        line += f", holding up {counted(waiting, 'request')}"
    shapes = found.texts(attr.COMPILE_INPUTS)
    return f"{line}; inputs {_shapes(shapes)}" if shapes else line


def _steps(summary: Summary) -> Iterator[str]:
    totals = summary.totals
    steps, timed = totals.samples(metric.STEP_REQUESTS), totals.samples(metric.STEP_DURATION)
    if not steps:
        return
    line = f"{counted(steps, 'step')}; mean batch {totals.sum(metric.STEP_REQUESTS) / steps:,.1f}"
    yield f"{line}, mean host time {duration(totals.sum(metric.STEP_DURATION) / timed)}" if timed else line
    tokens = totals.by(metric.STEP_TOKENS, attr.PHASE)
    yield f"tokens computed: {tokens.get('prefill', 0):,} prefill, {tokens.get('decode', 0):,} decode"


def _requests(summary: Summary) -> Iterator[str]:
    totals = summary.totals
    # The metric counts requests that the sampler left out; the spans may be ahead of its last export.
    count = max(totals.samples(metric.REQUEST_DURATION), summary.request_spans)
    if not count:
        if summary.engines.values:
            yield "none finished"
        return
    parts = [counted(count, "request")]
    if failed := sum(p.count for p in totals.series(metric.REQUEST_DURATION) if attr.ERROR_TYPE in p.attributes):
        parts.append(f"{failed:,} failed or unfinished")
    if preemptions := totals.by(metric.PREEMPTIONS, attr.PREEMPTION_MODE):
        parts.append(counted(sum(preemptions.values()), "preemption"))
    tokens = [f"{n:,} {kind}" for kind, n in totals.by(metric.TOKENS, attr.TOKEN_TYPE).items() if n]
    yield ", ".join(parts) + (f"; tokens: {', '.join(tokens)}" if tokens else "")
    yield from _largest_requests(summary, count)


def _largest_requests(summary: Summary, count: int) -> Iterator[str]:
    holders = [each for each in summary.largest_requests if attr.DEVICE_BLOCKS_PEAK in each.attributes]
    if holders and len(holders) < count:
        sampled = f" of {summary.request_spans:,} sampled" if summary.request_spans < count else ""
        yield f"the largest{sampled}:"
    for request in holders:
        number = request.attributes.integer
        parts = [f"peak {counted(number(attr.DEVICE_BLOCKS_PEAK) or 0, 'block')}"]
        if on_host := number(attr.HOST_BLOCKS_PEAK):
            parts.append(f"{on_host:,} on the host")
        if preemptions := number(attr.PREEMPTIONS):
            parts.append(counted(preemptions, "preemption"))
        name = shortened(request.attributes.text(attr.REQUEST_ID) or "", _ID_CHARACTERS)
        yield f"  {name}: {', '.join([*parts, duration(request.seconds)])}"


def _hooks(summary: Summary) -> Iterator[str]:
    states = summary.hook_states()
    inactive = sorted((hook, state) for hook, state in states.items() if state != "active")
    if inactive:
        yield f"{len(inactive):,} of {len(states):,} not active, so figures may be missing or low"
    for hook, state in inactive:
        yield f"  {hook}: {state}"


def _dropped(summary: Summary) -> Iterator[str]:
    for reason, count in summary.totals.by(metric.DROPPED, attr.DROP_REASON).items():
        if count:
            noun, why = _DROPPED.get(reason, ("item", f"({reason})"))
            yield f"{counted(count, noun)} {why}"


def _cautions(summary: Summary) -> Iterator[str]:
    if summary.schema_version > registry.VERSION:
        yield (
            f"the data has schema version {summary.schema_version} and this command reads {registry.VERSION}: "
            "upgrade otel-llm-inference"
        )
    if summary.totals.is_partial:
        yield "there were too many metric series to add up, so totals are low"
