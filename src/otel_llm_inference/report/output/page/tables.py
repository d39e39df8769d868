"""The requests and compiles that the page lists, when there are too many to list all."""

import heapq
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from otel_llm_inference.report.analysis.overview import WHEN
from otel_llm_inference.report.model import compiles as compile_spans
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Column, Request, known_columns
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.output.page.links import Links
from otel_llm_inference.report.wording import shortened
from otel_llm_inference.schema import attr

FIRST_ROWS = 100
MAX_COMPILES = 100
_LONGEST_TEXT = 16_000


class RequestTable(NamedTuple):
    """The first rows of the page's table of requests."""

    columns: list[Column]
    rows: list[Request]
    has_tenants: bool
    note: str | None


class CompileEntry(NamedTuple):
    """One compile, as the page lists it."""

    subject: str
    stage: str
    when: str
    outcome: str
    seconds: float
    inputs: str
    details: list[tuple[str, str]]
    victims: list[tuple[str, int | None]]  # the ids in its step, each with its row if the page has that request
    unnamed: int  # in its step, whose ids did not fit in the span
    place: tuple[float, float, int | None]  # its start, end and engine, as the requests' columns give theirs


class CompileList(NamedTuple):
    """The compiles that the page lists, with a note if some are left out."""

    entries: list[CompileEntry]
    note: str | None


def requests(recorded: Recorded, listed: list[Request]) -> RequestTable:
    """The rows that show before the page's script has run, or without it."""
    note = None
    if len(listed) < len(recorded.requests):
        note = f"The page has the {len(listed):,} slowest or failed. report --csv has all {len(recorded.requests):,}."
    elif len(listed) < recorded.request_count:
        note = f"Only {len(listed):,} of {recorded.request_count:,} requests were traced."
    slowest = heapq.nlargest(FIRST_ROWS, listed, key=attrgetter("seconds"))
    return RequestTable(known_columns(listed), slowest, any(each.tenant for each in listed), note)


def compiles(recorded: Recorded, links: Links) -> CompileList:
    def is_early(compile: Span) -> bool:
        return compile_spans.stage(compile) == "warmup"

    chosen = heapq.nsmallest(MAX_COMPILES, recorded.compiles, key=lambda each: (is_early(each), -each.seconds))
    note = None
    if len(chosen) < len(recorded.compiles):
        note = f"The {len(chosen)} slowest of {len(recorded.compiles):,}, late ones first. report --json has all."
    chosen.sort(key=lambda each: (is_early(each), each.start))
    return CompileList([_entry(each, recorded.first_time, links) for each in chosen], note)


def _entry(compile: Span, origin: int, links: Links) -> CompileEntry:
    stage, step = compile_spans.stage(compile), compile.attributes.integer(attr.STEP_NUMBER)
    return CompileEntry(
        shortened(compile_spans.subject(compile), 80),
        stage,
        WHEN[stage] if step is None else f"step {step:,}",
        compile_spans.outcome(compile),
        compile.seconds,
        shortened(", ".join(compile.attributes.texts(attr.COMPILE_INPUTS)), 200),
        [(heading, text[-_LONGEST_TEXT:]) for heading, text in _details(compile) if text],
        [(id[:256], links.beside(id, compile)) for id in compile.attributes.texts(attr.REQUEST_IDS)],
        compile.attributes.integer(attr.REQUEST_IDS_OMITTED) or 0,
        ((compile.start - origin) / 1e9, (compile.end - origin) / 1e9, links.engines.get(compile.engine)),
    )


def _details(compile: Span) -> Iterator[tuple[str, str | None]]:
    known = compile.attributes
    yield "Summary", known.text(attr.COMPILE_SUMMARY)
    yield "Inputs", "\n".join(known.texts(attr.COMPILE_INPUTS))
    yield "Nearest warmed", "\n".join(known.texts(attr.NEAREST))
    yield "Changed", "\n".join(known.texts(attr.COMPILE_CHANGES)) or known.text(attr.COMPILE_GUARD)
    yield "Reason", known.text(attr.COMPILE_REASON)
    yield "Graph breaks", "\n".join(known.texts(attr.GRAPH_BREAKS))
    yield "Error", compile.message or known.text(attr.ERROR_TYPE)
    keys = {"kind": attr.COMPILE_KIND, "backend": attr.COMPILE_BACKEND, "cache": attr.COMPILE_CACHE, "rank": attr.RANK}
    yield "Compiler", ", ".join(f"{word} {known[key]}" for word, key in keys.items() if key in known)
    keys = {"key": attr.CACHE_KEY, "missed:": attr.CACHE_MISS_REASON, "loading raised": attr.CACHE_ERROR}
    lines = [f"{word} {known[key]}" for word, key in keys.items() if key in known]
    yield "Cache", "\n".join([*lines, *known.texts(attr.CACHE_KEY_PARTS)])
    yield "Source", (file := known.text(attr.FILE)) and f"{file}:{known.integer(attr.LINE) or '?'}"
    yield "Stack", known.text(attr.STACKTRACE)
