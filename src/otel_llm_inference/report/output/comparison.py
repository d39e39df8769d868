"""A comparison in a terminal, and as JSON."""

import math
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from otel_llm_inference.report import labels
from otel_llm_inference.report.analysis.comparison import Comparison, Row
from otel_llm_inference.report.analysis.noise import BETTER, SAME, UNCLEAR, WORSE, requests_to_settle
from otel_llm_inference.report.analysis.objectives import Result
from otel_llm_inference.report.output.terminal import plain, show_sections
from otel_llm_inference.report.wording import listed, precise, rate, shortened

FORMAT, VERSION = "otel-llm-inference.comparison", 1
_WORDS = {
    WORSE: ("worse", "bold red"),
    BETTER: ("better", "bold green"),
    SAME: ("", ""),
    UNCLEAR: ("could be noise", "dim"),
}


def as_json(found: Comparison) -> dict[str, Any]:
    goodputs = (each.goodput and each.goodput._asdict() for each in found.judgements)
    return {
        "format": FORMAT,
        "version": VERSION,
        "regressions": [each.name for each in found.regressions],
        "figures": {each.name: {"a": each.a, "b": each.b, "verdict": each.verdict} for each in found.rows},
        "parts": {part: {"a": a, "b": b} for part, (a, b) in found.parts.items()},
        "settings": {name: {"a": a, "b": b} for name, (a, b) in found.settings.items()},
        "cautions": found.cautions,
        "objectives": [
            {"objective": a.objective.text, "limit": a.objective.seconds}
            | {name: {"measured": it.measured, "met": it.is_met} for name, it in (("a", a), ("b", b))}
            for a, b in _results(found)
        ],
        "goodput": dict(zip("ab", goodputs, strict=True)),
    }


def _results(found: Comparison) -> Iterator[tuple[Result, Result]]:
    return zip(*(each.results for each in found.judgements), strict=True)


def show(console: Console, found: Comparison, names: tuple[str, str]) -> None:
    if found.missed:
        console.print(plain(f"B misses {listed([each.text for each in found.missed], 4)}.", "bold red"))
    elif found.judgements[1].results:
        console.print(plain("B meets every objective.", "bold green"))
    if found.regressions:
        console.print(
            plain(f"B is worse than A in {listed([each.label for each in found.regressions], 4)}.", "bold red")
        )
    elif any(
        each.verdict == UNCLEAR and each.unit == "s" and (each.b or 0) > (each.a or math.inf) for each in found.rows
    ):
        console.print(plain("B shows no clear regression from A. Where it is slower, longer runs would tell.", "bold"))
    else:
        console.print(plain("B shows no regression from A.", "bold green"))
    if gains := [each.label for each in found.rows if each.verdict == BETTER and each.gates]:
        console.print(plain(f"B is better than A in {listed(gains, 4)}.", "bold green"))
    show_sections(console, [("A", [names[0]]), ("B", [names[1]]), ("Caution", found.cautions)])
    console.print()
    console.print(plain(f"{'':<27}{'A':>10}{'B':>10}{'change':>10}", "dim"))
    for row in found.rows:
        if row.a or row.b or row.unit == "s":
            words, style = _WORDS[row.verdict] if None not in (row.a, row.b) else ("", "")
            line = f"{row.label:<27}{_figure(row.a, row.unit):>10}{_figure(row.b, row.unit):>10}{_change(row):>10}"
            console.print(plain(line) + plain(words and f"  {words}", style), soft_wrap=True)
    if advice := _to_settle_throughput(found):
        console.print(plain(advice, "dim"))
    whole = max(map(sum, zip(*found.parts.values(), strict=True)), default=0)
    moved = [
        f"requests spent {precise(a)} -> {precise(b)} {labels.PARTS.get(part, part)}"
        for part, (a, b) in found.parts.items()
        if abs(b - a) >= whole / 50
    ]
    settings = [
        f"{shortened(name)}: {shortened(a or 'unset')} -> {shortened(b or 'unset')}"
        for name, (a, b) in found.settings.items()
    ]
    console.print()
    show_sections(console, [("Objectives", list(_objectives(found)))])
    if found.parts:
        show_sections(console, [("Mean time", moved[:4] or ["no part of a request's time moved"])])
    show_sections(console, [("Settings", settings or ["the recorded settings are the same"])])


def _to_settle_throughput(found: Comparison) -> str | None:
    unclear = (row for row in found.rows if row.unit == "rate" and row.verdict == UNCLEAR)
    if not (needed := [requests_to_settle(row.a, row.b) for row in unclear if row.a and row.b]):
        return None
    return (
        "Random arrivals alone could change throughput by that much. To settle it, send both runs one seeded load "
        f"that keeps the engine busy, or at least {math.ceil(max(needed) / 10) * 10:,} requests each."
    )


def _objectives(found: Comparison) -> Iterator[str]:
    for a, b in _results(found):
        yield f"{a.objective.text}: {_outcome(a)} -> {_outcome(b)}"
    first, second = (each.goodput for each in found.judgements)
    if first and second:
        before, after = (
            f"{'at least ' * (it.share < it.max_share)}{rate(it.requests_per_second)}" for it in (first, second)
        )
        yield f"goodput: {before} -> {after} requests/s"


def _outcome(result: Result) -> str:
    if result.measured is None:
        return "missed (too many requests failed)" if result.unserved else "not recorded"
    word = "met" if result.is_met else "not shown to be met" if result.is_undecided else "missed"
    return f"{word} ({precise(result.measured)})"


def _figure(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    return {"s": precise, "rate": rate, "share": "{:.1%}".format, "count": "{:,.0f}".format}[unit](value)


def _change(row: Row) -> str:
    if row.a is None or row.b is None:
        return ""
    if row.unit == "share":
        return f"{(row.b - row.a) * 100:+.1f} pt"
    return f"{row.b - row.a:+,.0f}" if row.unit == "count" else f"{row.b / row.a - 1:+z.0%}" if row.a else ""
