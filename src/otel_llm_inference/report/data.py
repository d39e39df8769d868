"""The report as JSON and the requests as CSV. Both are public: a field may be added, but never changed."""

import csv
import json
from codecs import StreamWriter
from datetime import UTC, datetime, timedelta
from typing import Any, TextIO

from otel_llm_inference.log import printable
from otel_llm_inference.report import compiles
from otel_llm_inference.report import findings as diagnosis
from otel_llm_inference.report.findings.finding import Finding
from otel_llm_inference.report.recorded import REPORT_FORMAT, Recorded
from otel_llm_inference.report.requests import Request
from otel_llm_inference.report.startup_time import Startup, imports_of
from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.schema import attr

VERSION = 1
_FINDING_FIELDS = ("name", "severity", "summary", "evidence", "advice", "count", "seconds", "stack")
_REQUEST_FIELDS = (
    *("id", "model", "trace_id", "start", "seconds", "input_tokens", "output_tokens"),
    *("device_blocks_peak", "host_blocks_peak", "block_seconds", "preemptions", "recomputed_tokens"),
    *("queued_seconds", "preempted_seconds", "compile_wait_seconds", "error_type", "incomplete"),
)
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def write_json(out: TextIO, recorded: Recorded, findings: list[Finding]) -> None:
    engine_fields = ("name", "version", "model", "block_size", "device_blocks", "host_blocks")
    report = {
        "format": REPORT_FORMAT,
        "version": VERSION,
        "healthy": diagnosis.is_healthy(findings),
        "findings": [{field: getattr(each, field) for field in _FINDING_FIELDS} for each in findings],
        "warnings": recorded.warnings,
        "totals": {
            "requests": recorded.request_count,
            "steps": recorded.step_count,
            "preemptions": recorded.preemption_count,
        },
        "engines": [{field: getattr(each, field) for field in engine_fields} for each in recorded.engines.values()],
        "startups": [_startup(each) for each in recorded.startups],
        "compiles": [_compile(each) for each in recorded.compiles],
        "requests": [_request(each) for each in recorded.requests],
    }
    json.dump(report, out, indent=2)
    out.write("\n")


def write_csv(out: StreamWriter, recorded: Recorded) -> None:
    # Quoted text stays one cell even where a spreadsheet splits at semicolons.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(_REQUEST_FIELDS)
    writer.writerows(map(_cell, _request(each).values()) for each in recorded.requests)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    # A reader that splits at semicolons may not honour the quotes, so each part is made safe.
    parts = printable(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_STARTS_A_FORMULA) else part for part in parts)


def moment(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)


def _time(nanoseconds: int) -> str:
    return moment(nanoseconds).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _request(request: Request) -> dict[str, Any]:
    return {field: getattr(request, field) for field in _REQUEST_FIELDS} | {"start": _time(request.start)}


def _startup(startup: Startup) -> dict[str, Any]:
    root = startup.root
    return {
        "model": root.attributes.text(attr.MODEL),
        "trace_id": root.trace_id,
        "start": _time(root.start),
        "seconds": root.seconds,
        "error_type": root.attributes.text(attr.ERROR_TYPE),
        "seconds_by_work": startup.seconds_by_work,
        "imports": [_imports(each) for each in imports_of(startup)],
    }


def _imports(imports: Span) -> dict[str, Any]:
    known = imports.attributes
    return {
        "pid": known.integer(attr.PID),
        "role": known.text(attr.ROLE),
        "seconds": imports.seconds,
        "cpu_seconds": known.number(attr.IMPORTS_CPU_SECONDS),
        "cpu_wait_seconds": known.number(attr.IMPORTS_CPU_WAIT_SECONDS),
        "without_bytecode": known.number(attr.IMPORTS_WITHOUT_BYTECODE),
    }


def _compile(compile: Span) -> dict[str, Any]:
    known = compile.attributes
    return {
        "trace_id": compile.trace_id,
        "start": _time(compile.start),
        "seconds": compile.seconds,
        "stage": compiles.stage(compile),
        "kind": known.text(attr.COMPILE_KIND),
        "outcome": compiles.outcome(compile),
        "function": known.text(attr.FUNCTION),
        "rank": known.integer(attr.RANK),
        "step": known.integer(attr.STEP_NUMBER),
        "cache": known.text(attr.COMPILE_CACHE),
        "cache_key": known.text(attr.CACHE_KEY),
        "cache_key_parts": known.texts(attr.CACHE_KEY_PARTS),
        "cache_miss_reason": known.text(attr.CACHE_MISS_REASON),
        "inputs": known.texts(attr.COMPILE_INPUTS),
        "reason": known.text(attr.COMPILE_REASON),
        "guard": known.text(attr.COMPILE_GUARD),
        "changes": known.texts(attr.COMPILE_CHANGES),
        "request_ids": known.texts(attr.REQUEST_IDS),
        "stack": known.text(attr.STACKTRACE),
    }
