"""`otel-llm-inference compare`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.cli.slo import objectives_of
from otel_llm_inference.cli.source import Scope, launch_option
from otel_llm_inference.log import printable
from otel_llm_inference.report.gc_pause import without_collections

if TYPE_CHECKING:
    from otel_llm_inference.report.model.recorded import Recorded


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--fail-on-regression", is_flag=True, help="Exit 1 if B is worse than A by more than noise.")
@click.option(
    "--slo",
    multiple=True,
    metavar="OBJECTIVE,...",
    help="Such as ttft.p95=500ms. Shows each objective in both runs, and exits 1 if B misses one.",
)
@click.option("--allow-incomplete", is_flag=True, help="Let those pass although a recording has lost data.")
@launch_option
@click.argument("a")
@click.argument("b")
@without_collections()
def compare(
    as_json: bool,
    fail_on_regression: bool,
    slo: tuple[str, ...],
    allow_incomplete: bool,
    launches: tuple[str, ...],
    a: str,
    b: str,
) -> None:
    """Set two recordings side by side, and say what changed from A to B.

    Either may be a window of this host's history, written SINCE..UNTIL. Give --launch once for both, or once for each.

    \b
    Examples:
      otel-llm-inference compare 13:50..14:00 14:10..now
      otel-llm-inference compare --fail-on-regression recordings/before recordings/after
      otel-llm-inference compare --slo ttft.p95=600ms,tpot.p95=35ms recordings/before recordings/after
    """
    from otel_llm_inference.report.analysis import comparison
    from otel_llm_inference.report.errors import CannotReport
    from otel_llm_inference.report.output import comparison as output
    from otel_llm_inference.report.output import terminal

    if len(launches) > 2:
        raise click.UsageError("Give --launch at most twice: for A, and for B.")
    wanted = objectives_of(slo)
    try:
        first, second = _read(a, launches[:1]), _read(b, launches[-1:])
    except CannotReport as error:
        raise Failure(str(error)) from error
    for warning in *first.warnings, *second.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    found = comparison.compare(first, second, wanted)
    if as_json:
        click.echo(json.dumps(output.as_json(found), indent=2))
    else:
        output.show(terminal.open_console(), found, (a, b))
    if fail_on_regression and bool(first.request_count) != bool(second.request_count):
        raise Failure(f"{b if first.request_count else a} has no requests, so the two cannot be compared.")
    if fail_on_regression and not all(each.has_work for each in (first, second)):
        raise Failure("A recording has no request and no step, so the two cannot be compared.")
    failed = [each.name for each in found.regressions if fail_on_regression] + [each.text for each in found.missed]
    is_in_doubt = (fail_on_regression and any(found.is_incomplete)) or (wanted and found.is_incomplete[1])
    failed += ["incomplete-data"] if is_in_doubt and not allow_incomplete else []
    if failed:
        click.echo(f"Failed on: {', '.join(failed)}", err=True)
        sys.exit(1)


def _read(name: str, launches: tuple[str, ...]) -> "Recorded":
    from otel_llm_inference.report.load import reading, window

    if ".." not in name or "/" in name or Path(name).exists():
        return reading.read([Path(name)], has_details=False)
    try:
        scope = Scope(window.of_range(name), launches)
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None
    return scope.read((), has_details=False)
