"""A request's explanation in a terminal."""

from collections.abc import Iterator

from rich.console import Console

from otel_llm_inference.report import compiles
from otel_llm_inference.report.data import moment
from otel_llm_inference.report.explanation import sentences, timeline
from otel_llm_inference.report.findings import remedies, slowdowns
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.report.terminal import plain, show_row, show_sections
from otel_llm_inference.report.wording import counted, duration, share, shortened
from otel_llm_inference.schema import attr, parts, span

BAR_CELLS = 40
MOST_PHASES = 16


def show(console: Console, recorded: Recorded, request: Request) -> None:
    console.print(plain(f"{request.id} took {duration(request.seconds)}", "bold"), soft_wrap=True)
    show_row(console, plain(""), ", ".join(_facts(request)), "dim")
    for heading, lines in ("Timeline", _timeline(request)), ("Time", _parts(request)):
        for at, line in enumerate(lines):
            if not at:
                console.print()
            console.print(plain(f"{'' if at else heading:<11}", "dim") + plain(line), soft_wrap=True)
    console.print()
    show_sections(console, [("Why", [*sentences(request), *_incidents(recorded, request)])])
    part, seconds = next(
        (each for each in parts.largest_first(request.parts) if each[0] not in parts.ON_ITS_TOKENS), ("", 0)
    )
    if seconds >= request.seconds / 4 and remedies.has_remedy(part):
        show_row(console, plain("Fix", "green"), remedies.remedy(recorded, part))


def _facts(request: Request) -> Iterator[str]:
    yield f"arrived {moment(request.start):%Y-%m-%d %H:%M:%S} UTC"
    if request.tenant:
        yield f"tenant {request.tenant}"
    if request.input_tokens is not None:
        cached = f" ({request.cached_tokens:,} cached)" if request.cached_tokens else ""
        yield counted(request.input_tokens, "prompt token") + cached
    if request.output_tokens is not None:
        yield counted(request.output_tokens, "output token")
    if request.time_to_first_token is not None:
        yield f"TTFT {duration(request.time_to_first_token)}"
    yield f"trace {request.trace_id}"


def _timeline(request: Request) -> Iterator[str]:
    phases, scale = list(timeline(request)), BAR_CELLS / (request.seconds or 1)
    for name, start, seconds in phases[:MOST_PHASES]:
        left = min(BAR_CELLS - 1, max(0, round(start * scale)))
        bar = " " * left + "#" * min(BAR_CELLS - left, max(1, round(seconds * scale)))
        yield f"{name:<9} |{bar:<{BAR_CELLS}}| {duration(seconds):>7}"
    if len(phases) > MOST_PHASES:
        yield f"and {len(phases) - MOST_PHASES:,} more"


def _parts(request: Request) -> Iterator[str]:
    for part, seconds in parts.largest_first(request.parts):
        if seconds >= request.seconds / 200:
            yield f"{part:<18} {duration(seconds):>7} {share(seconds, request.seconds):>4}  {parts.PARTS[part]}"


def _incidents(recorded: Recorded, request: Request) -> Iterator[str]:
    def longest(spans: list[Span], part: str) -> Span | None:
        during = (
            each
            for each in spans
            if each.engine == request.engine and each.start < request.end and request.start < each.end
        )
        is_notable = request.parts.get(part, 0) >= request.seconds * parts.NOTABLE_SHARE
        found = max(during, key=lambda each: each.seconds, default=None)
        return found if is_notable and found and found.seconds >= request.parts[part] / 4 else None

    of_server = [each for each in recorded.spans(span.SLOWDOWN) if not each.attributes.integer(attr.SLOWDOWN_STEPS)]
    of_engine = [each for each in recorded.spans(span.SLOWDOWN) if each.attributes.integer(attr.SLOWDOWN_STEPS)]
    for found in longest([*filter(slowdowns.has_own_cause, of_engine)], "slowdown"), longest(of_server, "server"):
        if found:
            yield slowdowns.describe(found)
    if found := longest(recorded.compiles, "compile"):
        yield f"The compile was of {shortened(compiles.subject(found), 80)}, and took {duration(found.seconds)}."
