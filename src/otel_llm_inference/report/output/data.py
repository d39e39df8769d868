"""The report as JSON and the requests as CSV. Both are public: a field may be added, but never changed."""

import csv
import json
import math
from codecs import StreamWriter
from typing import Any, TextIO

from msgspec.structs import asdict

from otel_llm_inference.log import printable
from otel_llm_inference.report.analysis import tenants as tenant_table
from otel_llm_inference.report.analysis import verdict
from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.analysis.objectives import NO_OBJECTIVES, Judgement
from otel_llm_inference.report.model import compiles, startup_waits, tenants
from otel_llm_inference.report.model.distribution import Distribution
from otel_llm_inference.report.model.figures import latency, ranks
from otel_llm_inference.report.model.recorded import REPORT_FORMAT, Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.startup_time import Startup, imports_of
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.output import tuning
from otel_llm_inference.report.wording import timestamp
from otel_llm_inference.schema import attr
from otel_llm_inference.schema.parts import PARTS

VERSION = 1
MAX_TENANTS = 1000
_FINDING_FIELDS = ("name", "severity", "summary", "evidence", "advice", "count", "seconds", "stack")
_REQUEST_FIELDS = (
    *("id", "model", "trace_id", "start", "seconds", "input_tokens", "output_tokens"),
    *("device_blocks_peak", "host_blocks_peak", "block_seconds", "preemptions", "recomputed_tokens"),
    *("queued_seconds", "preempted_seconds", "compile_wait_seconds", "error_type", "incomplete"),
    *("response_id", "time_to_first_token", "time_per_output_token", "cached_tokens", "finish_reason", "tenant"),
)
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def write_json(out: TextIO, recorded: Recorded, findings: list[Finding], judgement: Judgement = NO_OBJECTIVES) -> None:
    engine_fields = ("name", "version", "model", "block_size", "device_blocks", "host_blocks")
    report = {
        "format": REPORT_FORMAT,
        "version": VERSION,
        "healthy": verdict.is_healthy(findings),
        "checks": verdict.checks(recorded, findings, judgement)._asdict(),
        "findings": [*map(_finding, findings)],
        "warnings": recorded.warnings,
        "totals": {
            "requests": recorded.request_count,
            "steps": recorded.step_count,
            "preemptions": recorded.incidents.preemptions,
        },
        "latency": {kind.name: _distribution(found) for kind, found in recorded.latency.distributions().items()},
        "throughput": (rates := recorded.traffic.throughput) and rates._asdict(),
        "hit_rate": recorded.traffic.hit_rate,
        "prefix_cache": (prefixes := recorded.prefix_cache) and prefixes._asdict(),
        "seconds_by_part": recorded.traffic.seconds_by_part,
        "objectives": [
            {"objective": it.objective.text, "limit": it.objective.seconds, "measured": it.measured, "met": it.is_met}
            | {name: bound if math.isfinite(bound) else None for name, bound in it.bounds._asdict().items()}
            for it in judgement.results
        ],
        "goodput": judgement.goodput and judgement.goodput._asdict(),
        "tenants": _tenants(recorded, judgement),
        "engines": [{field: getattr(each, field) for field in engine_fields} for each in recorded.engines.values()],
        "ranks": _ranks(recorded),
        "startups": [_startup(each) for each in recorded.startups],
        "compiles": [_compile(each) for each in recorded.compiles],
        "requests": [_request(each) | {"parts": each.parts} | causes(each) for each in recorded.requests],
    }
    json.dump(report, out, indent=2)
    out.write("\n")


def write_csv(out: StreamWriter, recorded: Recorded) -> None:
    # Quoted text stays one cell even where a spreadsheet splits at semicolons.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*_REQUEST_FIELDS, *(f"time.{part}" for part in PARTS)])
    for each in recorded.requests:
        parts = (each.parts.get(part, 0.0) if each.parts else None for part in PARTS)
        writer.writerow([*map(_cell, _request(each).values()), *parts])


def causes(request: Request) -> dict[str, Any]:
    """Who took a request's time, as the report and the explanation both give it."""
    return {
        "delayed_by": [*map(asdict, request.delayed_by)],
        "delayed_by_tenants": [each._asdict() for each in request.delayed_by_tenants],
        "own_call_seconds": request.own_call_seconds,
        "priority": request.priority,
        "lower_priority_seconds": request.lower_priority_seconds,
    }


def _tenants(recorded: Recorded, judgement: Judgement) -> list[dict[str, Any]]:
    found = tenants.of(recorded)
    return [
        {
            "name": row.name,
            "requests": round(row.usage.requests),
            "traced_requests": row.traced,
            "input_tokens": round(row.usage.input_tokens),
            "output_tokens": round(row.usage.output_tokens),
            "step_seconds": float(row.usage.step_seconds) if found.has_times else None,
            "block_seconds": float(row.usage.block_seconds),
            "delay_suffered": float(row.usage.delay_suffered),
            "delay_caused": float(row.usage.delay_caused) if found.has_times else None,
            "latency": {kind.name: _distribution(each) for kind, each in row.latency.items()},
            "goodput": row.goodput and row.goodput._asdict(),
            "source": found.source,
            "exact": found.is_exact,
        }
        for row in tenant_table.rows(recorded, found, judgement, MAX_TENANTS)
    ]


def _ranks(recorded: Recorded) -> list[dict[str, Any]]:
    names, fields = ranks.names(recorded.ranks), [each for each in ranks.Rank._fields if each != "engine"]
    return [
        {"name": names[each.engine, each.rank]} | {field: getattr(each, field) for field in fields}
        for each in recorded.ranks
    ]


def _finding(finding: Finding) -> dict[str, Any]:
    prediction = finding.plan and tuning.prediction(finding.plan)
    return {field: getattr(finding, field) for field in _FINDING_FIELDS} | {"prediction": prediction}


def _distribution(found: Distribution) -> dict[str, Any]:
    percentiles = {f"p{each}": found.percentile(each) for each in latency.PERCENTILES}
    return percentiles | {"mean": found.mean, "count": found.samples, "source": found.source}


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    # A reader that splits at semicolons may not honour the quotes, so each part is made safe.
    parts = printable(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_STARTS_A_FORMULA) else part for part in parts)


def _request(request: Request) -> dict[str, Any]:
    return {field: getattr(request, field) for field in _REQUEST_FIELDS} | {"start": timestamp(request.start)}


def _startup(startup: Startup) -> dict[str, Any]:
    root = startup.root
    return {
        "model": root.attributes.text(attr.MODEL),
        "trace_id": root.trace_id,
        "start": timestamp(root.start),
        "seconds": root.seconds,
        "error_type": root.attributes.text(attr.ERROR_TYPE),
        "seconds_by_work": startup.seconds_by_work,
        "waits_by_work": {
            work: [{"kind": each.kind, "seconds": each.seconds, "place": each.place or None} for each in found]
            for work, found in startup_waits.by_work(startup).items()
        },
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
        "start": timestamp(compile.start),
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
