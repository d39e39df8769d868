"""The report in a terminal. Text is escaped here, whoever wrote it, and is never read as markup."""

import heapq
import textwrap
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from otel_llm_inference.log import printable
from otel_llm_inference.report.analysis import headline, overview, tenants, verdict
from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.analysis.objectives import NO_OBJECTIVES, Judgement
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import known_columns
from otel_llm_inference.report.wording import figure, shortened, shortened_id

MAX_ROWS = 10
_WIDEST = 120
_MARGIN = 11
# Two short lines each, so that the table fits in 80 columns.
_HEADINGS = {
    "seconds": "Total",
    "time_to_first_token": "TTFT",
    "queued_seconds": "Queued",
    "preempted_seconds": "Pre-\nempted",
    "interference_seconds": "Lost to\nothers",
    "compile_seconds": "Lost to\ncompiles",
    "device_blocks_peak": "KV\nblocks",
    "host_blocks_peak": "CPU\nblocks",
}
_LEGEND = {
    "device_blocks_peak": "Blocks are the most that a request held at once.",
    "interference_seconds": '"Lost to others" estimates the time that other requests added to its steps.',
}
_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


class _Console(Console):
    """A console that leaves a closed pipe to its caller."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit 1, which means that a finding was found


def open_console(stderr: bool = False) -> Console:
    console = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    return console


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def show(console: Console, recorded: Recorded, findings: list[Finding], judgement: Judgement = NO_OBJECTIVES) -> None:
    style = "bold green" if verdict.is_healthy(findings) else "bold"
    console.print(plain(verdict.sentence(recorded, findings, judgement), style))
    _show_headline(console, headline.of(recorded, findings, judgement))
    for finding in findings:
        console.print()
        _show_finding(console, finding, next(each for each in findings if each.advice == finding.advice))
    console.print()
    show_sections(console, overview.sections(recorded))
    if found := tenants.table(recorded, judgement, MAX_ROWS):
        console.print()
        _show_tenants(console, found)
    if recorded.requests:
        console.print()
        _show_requests(console, recorded)


def show_row(console: Console, label: Text, text: str, style: str = "") -> None:
    """The text wraps beside its label. A word is never broken, so that a path can be copied."""
    width = max(20, console.width - _MARGIN)
    for line in textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False):
        console.print(Text.assemble(label, " " * (_MARGIN - len(label)), (line, style)), soft_wrap=True)
        label = Text()


def show_sections(console: Console, sections: Iterable[tuple[str, Sequence[str]]]) -> None:
    for heading, lines in sections:
        for index, line in enumerate(lines):
            show_row(console, plain("" if index else heading, "dim"), line)


def _show_headline(console: Console, found: headline.Headline) -> None:
    if found.rows or found.lines:
        console.print()
    for label, cells in [("Latency", found.columns), *found.rows] if found.rows else ():
        line = plain(f"{label:<{_MARGIN - 1}}", "dim") + plain(
            "".join(f"{each:>10}" for each in cells), "dim" * (label == "Latency")
        )
        console.print(line, soft_wrap=True)
    show_sections(console, found.lines)


def _show_finding(console: Console, finding: Finding, first_with_its_advice: Finding) -> None:
    label = plain(finding.severity.upper(), _COLOURS[finding.severity])
    show_row(console, label, f"{finding.summary} [{finding.name}]", "bold")
    for line in finding.evidence:
        show_row(console, plain("         -", "dim"), line)
    is_said = (finding.plan or first_with_its_advice.name == "imbalance") and first_with_its_advice is not finding
    advice = f"The same as for [{first_with_its_advice.name}]." if is_said else finding.advice
    show_row(console, plain("      Fix:", "green"), advice)


def _table(subject: str, headings: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="dim")
    table.add_column(subject, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _show_tenants(console: Console, found: tenants.Table) -> None:
    """Columns that do not fit beside the names go on in a second table, so that no figure is cut."""
    names = [plain(shortened_id(name, 24)) if name else plain(tenants.REST, "dim") for name, _ in found.rows]
    headings = [each.replace(" ", "\n").replace("-", "-\n") for each in found.headings]
    room = console.width - max(len("Tenant"), *(each.cell_len for each in names))
    groups: list[list[int]] = [[]]
    used = 0
    for at, heading in enumerate(headings):
        width = 2 + max(map(len, [*heading.split(), *(cells[at] for _, cells in found.rows)]))
        if (used := used + width) > room and groups[-1]:
            groups.append([])
            used = width
        groups[-1].append(at)
    for group in groups:
        table = _table("Tenant", [headings[at] for at in group])
        for name, (_, cells) in zip(names, found.rows, strict=True):
            table.add_row(name, *(plain(cells[at]) for at in group))
        console.print(table)
        if group is not groups[-1]:
            console.print()
    if found.notes:
        console.print(plain(" ".join(found.notes), "dim"))


def _show_requests(console: Console, recorded: Recorded) -> None:
    requests = heapq.nlargest(MAX_ROWS, recorded.requests, key=lambda each: each.seconds)
    # A column that says nothing of these gives its room to the ids.
    columns = [
        each
        for each in known_columns(requests)
        if each.field in _HEADINGS and any(getattr(it, each.field) for it in requests)
    ]
    table = _table("Request", [_HEADINGS[column.field] for column in columns])
    for request in requests:
        cells = (plain(figure(getattr(request, column.field), column.unit)) for column in columns)
        outcome = f" ({shortened(request.outcome, 24)})" if request.outcome else ""
        table.add_row(plain(shortened_id(request.id, 48) + outcome, "red" if request.outcome else ""), *cells)
    console.print(table)
    for legend in filter(None, (_LEGEND.get(each.field) for each in columns)):
        console.print(plain(legend, "dim"))
    traced = "" if recorded.census.is_all_traced else " traced"
    which = f"The {MAX_ROWS} slowest of {len(recorded.requests):,}{traced} requests; `report --csv` gives all. "
    more = "`otel-llm-inference explain ID` explains a request."
    console.print(plain(which * (len(recorded.requests) > MAX_ROWS) + more, "dim"))
