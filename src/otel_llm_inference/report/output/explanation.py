"""A request's explanation in a terminal, and as JSON."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from rich.console import Console

from otel_llm_inference.report.analysis import call_summary
from otel_llm_inference.report.analysis.explanation import (
    MAX_PHASES,
    Explainer,
    estimated,
    facts,
    time_by_part,
    timeline,
    took,
)
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.output.data import causes
from otel_llm_inference.report.output.terminal import plain, show_row, show_sections
from otel_llm_inference.report.wording import duration, moment, share, timestamp
from otel_llm_inference.schema import parts

FORMAT, VERSION = "otel-llm-inference.explanation", 1
BAR_CELLS = 40
_AROUND = timedelta(minutes=2)
MAX_SHOWN = 2  # of those that one id names. More are summed up


def show_each(console: Console, explainer: Explainer, requests: Sequence[Request]) -> None:
    for at, request in enumerate(requests):
        if at:
            console.print("\n")
        show(console, explainer, request)


def show_named(console: Console, explainer: Explainer, requests: Sequence[Request]) -> None:
    """The requests that one id names, the slowest first."""
    if len(requests) <= MAX_SHOWN:
        show_each(console, explainer, requests)
        return
    console.print(plain(call_summary.heading(requests), "bold"), soft_wrap=True)
    show_row(console, plain(""), ", ".join(call_summary.facts(requests)), "dim")
    console.print()
    show_sections(console, call_summary.sections(explainer.recorded, requests))
    console.print()
    console.print(plain(f"The slowest of the {len(requests):,} follows. --json gives all.", "dim"))
    console.print()
    show(console, explainer, requests[0])


def show(console: Console, explainer: Explainer, request: Request) -> None:
    console.print(plain(f"{request.id} {took(request)}", "bold"), soft_wrap=True)
    arrival = f"arrived {moment(request.start):%Y-%m-%d %H:%M:%S} UTC"
    show_row(console, plain(""), ", ".join([arrival, *facts(request), f"trace {request.trace_id}"]), "dim")
    for heading, lines in ("Timeline", _timeline(request)), ("Time", _parts(request)):
        for at, line in enumerate(lines):
            if not at:
                console.print()
            console.print(plain(f"{'' if at else heading:<11}", "dim") + plain(line), soft_wrap=True)
    console.print()
    show_sections(console, [("Why", [*map(str, explainer.why(request))])])
    show_row(console, plain("Estimated", "dim"), estimated(request), "dim")
    if advice := explainer.advice(request):
        show_row(console, plain("Fix", "green"), advice)


def _timeline(request: Request) -> Iterator[str]:
    phases, scale = list(timeline(request)), BAR_CELLS / (request.seconds or 1)
    for name, start, seconds in phases[:MAX_PHASES]:
        left = min(BAR_CELLS - 1, max(0, round(start * scale)))
        bar = " " * left + "#" * min(BAR_CELLS - left, max(1, round(seconds * scale)))
        yield f"{name:<9} |{bar:<{BAR_CELLS}}| {duration(seconds):>7}"
    if len(phases) > MAX_PHASES:
        yield f"and {len(phases) - MAX_PHASES:,} more"


def _parts(request: Request) -> Iterator[str]:
    for part, seconds, where in sorted(time_by_part(request), key=lambda each: -each[1]):
        yield f"{part:<18} {duration(seconds):>7} {share(seconds, request.seconds):>4}  {where}"


def as_json(explainer: Explainer, requests: Sequence[Request]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "requests": [_as_json(explainer, each) for each in requests]}


def _as_json(explainer: Explainer, request: Request) -> dict[str, Any]:
    return {
        "id": request.id,
        "response_id": request.response_id,
        "trace_id": request.trace_id,
        "tenant": request.tenant,
        "start": timestamp(request.start),
        "seconds": request.seconds,
        "parts": dict(parts.largest_first(request.parts)),
        "time_to_first_token": request.time_to_first_token,
        "time_per_output_token": request.time_per_output_token,
        **causes(request),
        "timeline": [{"phase": name, "start": start, "seconds": seconds} for name, start, seconds in timeline(request)],
        "explanation": [*map(str, explainer.why(request))],
        "advice": explainer.advice(request),
    }


def window_around(request: Request) -> str:
    """The options that choose the minutes around a request."""
    times = moment(request.start) - _AROUND, moment(request.end) + _AROUND
    return "--since {:%Y-%m-%dT%H:%M:%SZ} --until {:%Y-%m-%dT%H:%M:%SZ}".format(*times)
