"""The requests and compiles that the page lists, when there are too many to list all."""

import heapq
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from otel_llm_inference.report import compiles as compile_spans
from otel_llm_inference.report.overview import WHEN
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.requests import Column, Request, known_columns, largest_first
from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.report.wording import listed, shortened
from otel_llm_inference.schema import attr

MOST_REQUESTS = 500
LEADERS = 50
MOST_COMPILES = 100
_LONGEST_TEXT = 16_000


class RequestTable(NamedTuple):
    columns: list[Column]
    rows: list[Request]
    note: str | None


class CompileEntry(NamedTuple):
    subject: str
    stage: str
    when: str
    outcome: str
    seconds: float
    inputs: str
    details: list[tuple[str, str]]


class CompileList(NamedTuple):
    entries: list[CompileEntry]
    note: str | None


def requests(recorded: Recorded) -> RequestTable:
    rows, columns, note = recorded.requests, known_columns(recorded.requests), None
    if len(rows) > MOST_REQUESTS:
        # Whichever column is sorted from the top, its first rows are the true ones.
        leaders = [each for each in rows if each.error_type][:LEADERS]
        for value in (attrgetter(column.field) for column in columns):
            leaders += heapq.nlargest(LEADERS, filter(value, rows), key=value)
        rows = list({id(each): each for each in leaders}.values())
        note = (
            f"{len(rows):,} of {len(recorded.requests):,} requests: the top {LEADERS} of every column, and the first "
            f"{LEADERS} that failed. The findings cover all of them, and so does report --csv."
        )
    return RequestTable(columns, sorted(rows, key=largest_first), note)


def compiles(recorded: Recorded) -> CompileList:
    def is_early(compile: Span) -> bool:
        return compile_spans.stage(compile) == "warmup"

    chosen = heapq.nsmallest(MOST_COMPILES, recorded.compiles, key=lambda each: (is_early(each), -each.seconds))
    note = None
    if len(chosen) < len(recorded.compiles):
        note = f"The {len(chosen)} slowest of {len(recorded.compiles):,}, late ones first. report --json has all."
    return CompileList([_entry(each) for each in sorted(chosen, key=lambda each: (is_early(each), each.start))], note)


def _entry(compile: Span) -> CompileEntry:
    stage, step = compile_spans.stage(compile), compile.attributes.integer(attr.STEP_NUMBER)
    return CompileEntry(
        shortened(compile_spans.subject(compile), 80),
        stage,
        WHEN[stage] if step is None else f"step {step:,}",
        compile_spans.outcome(compile),
        compile.seconds,
        shortened(", ".join(compile.attributes.texts(attr.COMPILE_INPUTS)), 200),
        [(heading, text[-_LONGEST_TEXT:]) for heading, text in _details(compile) if text],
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
    yield "Requests", listed(known.texts(attr.REQUEST_IDS), 12, ", ")
    yield "Stack", known.text(attr.STACKTRACE)
