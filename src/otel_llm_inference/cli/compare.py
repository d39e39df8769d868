"""`otel-llm-inference compare`."""

import json
import sys
from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.cli.slo import objectives_of
from otel_llm_inference.log import printable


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
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
def compare(
    as_json: bool, fail_on_regression: bool, slo: tuple[str, ...], allow_incomplete: bool, a: Path, b: Path
) -> None:
    """Set two recordings side by side, and say what changed from A to B.

    \b
    Examples:
      otel-llm-inference compare --fail-on-regression recordings/before recordings/after
      otel-llm-inference compare --slo ttft.p95=600ms,tpot.p95=35ms recordings/before recordings/after
    """
    from otel_llm_inference.report.analysis import comparison
    from otel_llm_inference.report.errors import CannotReport
    from otel_llm_inference.report.load import reading
    from otel_llm_inference.report.output import comparison as output
    from otel_llm_inference.report.output import terminal

    wanted = objectives_of(slo)
    try:
        first, second = reading.read([a]), reading.read([b])
    except CannotReport as error:
        raise Failure(str(error)) from error
    for warning in *first.warnings, *second.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    found = comparison.compare(first, second, wanted)
    if as_json:
        click.echo(json.dumps(output.as_json(found), indent=2))
    else:
        output.show(terminal.open_console(), found, (str(a), str(b)))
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
