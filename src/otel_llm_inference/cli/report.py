"""`otel-llm-inference report`."""

import codecs
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.cli.slo import objectives_of
from otel_llm_inference.cli.source import Scope, scoped
from otel_llm_inference.log import printable
from otel_llm_inference.report.analysis.finding import ANY, NAMES
from otel_llm_inference.report.gc_pause import without_collections

if TYPE_CHECKING:
    from otel_llm_inference.report.analysis.advisor import Advisor
    from otel_llm_inference.report.analysis.finding import Finding
    from otel_llm_inference.report.analysis.objectives import Judgement
    from otel_llm_inference.report.model.recorded import Recorded


def _finding_names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> set[str]:
    choice = click.Choice([*NAMES, ANY])
    return {choice.convert(name.strip(), option, context) for value in values for name in value.split(",")}


@click.command(
    epilog="\b\nFindings:\n" + "\n".join("  " + ", ".join(NAMES[at : at + 4]) for at in range(0, len(NAMES), 4))
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings and the data as JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every request as CSV.")
@click.option(
    "--html",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where the page goes.  [default: report.html in the folder; no page for the history, --json or --csv]",
)
@click.option(
    "--perfetto",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Also write steps and requests for ui.perfetto.dev.",
)
@click.option(
    "--fail-on",
    multiple=True,
    callback=_finding_names,
    metavar="FINDING,...",
    help=f"Exit 1 if one of these is found, or could have gone unseen. `{ANY}` is any error or warning.",
)
@click.option(
    "--allow-incomplete", is_flag=True, help="Let --fail-on judge only what was seen, as of a running engine."
)
@click.option(
    "--slo",
    multiple=True,
    metavar="OBJECTIVE,...",
    help="Such as ttft.p95=500ms, for ttft, tpot, itl or duration. Gives goodput and the finding `slo`.",
)
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[DIR_OR_FILE]...")
@scoped
@without_collections()
def report(
    as_json: bool,
    as_csv: bool,
    html: Path | None,
    perfetto: Path | None,
    fail_on: set[str],
    allow_incomplete: bool,
    slo: tuple[str, ...],
    paths: tuple[Path, ...],
    scope: Scope,
) -> None:
    """Say what is wrong in a recording, and write its HTML page.

    With none named, reads this host's history. Also reads what `run` and `save` write, and up to 2 GiB of the JSON of
    the Collector's file exporter, Jaeger and Tempo, plain or gzip. Exits 2 if that cannot be read.

    \b
    Examples:
      otel-llm-inference report --last 10m
      otel-llm-inference report recordings/20260101-120000
      otel-llm-inference report --slo ttft.p95=500ms --fail-on slo recordings/20260101-120000
      otel-llm-inference report --fail-on late-compile,leak traces.json.gz
    """
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    from otel_llm_inference.report.analysis import findings, gate, objectives, overview
    from otel_llm_inference.report.analysis.advisor import Advisor
    from otel_llm_inference.report.errors import CannotReport
    from otel_llm_inference.report.output import data, page
    from otel_llm_inference.report.output.perfetto import write as write_perfetto

    wanted = objectives_of(slo)
    if "slo" in fail_on and not wanted:
        raise click.UsageError("--fail-on slo needs an objective, such as --slo ttft.p95=500ms.")
    try:
        found = scope.read(paths)
        found.warnings += overview.merging_warnings(found)
        judgement = objectives.judge(found, wanted)
        diagnosis = findings.diagnose(advisor := Advisor(found, judgement))
        if html:
            page.write(html, advisor, diagnosis)
        if perfetto:
            write_perfetto(perfetto, found)
    except CannotReport as error:
        raise Failure(str(error)) from error
    for warning in found.warnings:
        _warn(warning)
    if as_json:
        data.write_json(sys.stdout, found, diagnosis, judgement)
    elif as_csv:
        data.write_csv(codecs.getwriter("utf-8")(sys.stdout.buffer), found)
    else:
        _show(found, diagnosis, judgement, html or _write_default_page(paths, advisor, diagnosis))
    if failed := gate.failures(found, diagnosis, fail_on, allow_incomplete):
        click.echo(f"Failed on: {', '.join(failed)}", err=True)
        sys.exit(1)


def _write_default_page(paths: tuple[Path, ...], advisor: "Advisor", diagnosis: "list[Finding]") -> Path | None:
    """The page comes before the terminal's text, so that it is written even if a reader such as `head` hangs up."""
    from otel_llm_inference.report.errors import CannotReport
    from otel_llm_inference.report.output import page

    try:
        if path := page.default_path(paths) if paths else None:
            page.write(path, advisor, diagnosis)
    except CannotReport as error:  # a folder that is read-only must not cost the diagnosis
        _warn(str(error))
        return None
    return path


def _show(found: "Recorded", diagnosis: "list[Finding]", judgement: "Judgement", html: Path | None) -> None:
    from otel_llm_inference.report.output import terminal

    console = terminal.open_console()
    terminal.show(console, found, diagnosis, judgement)
    if html:
        console.print()
        terminal.show_sections(console, [("Page", [str(html)])])


def _warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)
