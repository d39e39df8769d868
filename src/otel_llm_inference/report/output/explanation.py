"""A request's explanation in a terminal."""

from collections.abc import Iterable, Iterator

from rich.console import Console

from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.explanation import sentences, timeline
from otel_llm_inference.report.analysis.findings import slowdowns
from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.output.terminal import plain, show_row, show_sections
from otel_llm_inference.report.wording import counted, duration, moment, share, shortened
from otel_llm_inference.schema import attr, parts, span

BAR_CELLS = 40
MAX_PHASES = 16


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
        show_row(console, plain("Fix", "green"), remedies.remedy(recorded, part, request))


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
    for name, start, seconds in phases[:MAX_PHASES]:
        left = min(BAR_CELLS - 1, max(0, round(start * scale)))
        bar = " " * left + "#" * min(BAR_CELLS - left, max(1, round(seconds * scale)))
        yield f"{name:<9} |{bar:<{BAR_CELLS}}| {duration(seconds):>7}"
    if len(phases) > MAX_PHASES:
        yield f"and {len(phases) - MAX_PHASES:,} more"


def _parts(request: Request) -> Iterator[str]:
    for part, seconds in parts.largest_first(request.parts):
        if seconds >= request.seconds / 200:
            yield f"{part:<18} {duration(seconds):>7} {share(seconds, request.seconds):>4}  {parts.PARTS[part]}"


def _incidents(recorded: Recorded, request: Request) -> Iterator[str]:
    least = request.seconds * parts.NOTABLE_SHARE

    def overlap(found: Span) -> float:
        return (min(found.end, request.end) - max(found.start, request.start)) / 1e9 * (found.engine == request.engine)

    def longest(spans: Iterable[Span], seconds: float) -> Span | None:
        found = max(spans, key=overlap, default=None)
        return found if found and overlap(found) >= seconds / 10 > 0 else None

    own = [*filter(slowdowns.has_own_cause, recorded.spans(span.SLOWDOWN))]
    of_engine = (each for each in own if each.attributes.integer(attr.SLOWDOWN_STEPS))
    if (lost := request.parts.get("slowdown", 0)) >= least and (found := longest(of_engine, lost)):
        yield slowdowns.describe(found)
    of_server = (each for each in own if not each.attributes.integer(attr.SLOWDOWN_STEPS))
    if (found := longest(of_server, request.seconds)) is not None:
        if request.parts.get("server", 0) < overlap(found) / 2:
            yield f"Its stream froze for {duration(overlap(found))} in the API server, while the engine went on."
        yield slowdowns.describe(found)
    if (lost := request.parts.get("compile", 0)) >= least and (found := longest(recorded.compiles, lost)):
        yield f"The compile was of {shortened(compiles.subject(found), 80)}, and took {duration(found.seconds)}."
    if (request.queued_seconds or 0) >= least and remedies.setting(recorded, "policy") == "priority":
        yield "The engine schedules by priority, so later requests can have gone first."
