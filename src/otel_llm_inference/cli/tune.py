"""`otel-llm-inference tune`."""

import json
import math
import sys
from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.cli.slo import objectives_of
from otel_llm_inference.cli.source import Scope, scoped
from otel_llm_inference.log import printable
from otel_llm_inference.report.gc_pause import without_collections


@click.command()
@click.option(
    "--set", "changes", multiple=True, metavar="NAME=VALUE", help="Change one of the engine's settings. Repeatable."
)
@click.option(
    "--load",
    type=click.FloatRange(0.01, 100),
    default=1,
    metavar="FACTOR",
    help="Requests arrive so many times as fast.",
)
@click.option("--replicas", type=click.IntRange(1, 64), default=1, metavar="N", help="So many engines share the load.")
@click.option(
    "--slo",
    multiple=True,
    metavar="OBJECTIVE,...",
    help="Such as ttft.p95=600ms. Finds the least change that meets them, and the headroom.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[RECORDING]...")
@scoped
@without_collections()
def tune(
    changes: tuple[str, ...],
    load: float,
    replicas: int,
    slo: tuple[str, ...],
    as_json: bool,
    paths: tuple[Path, ...],
    scope: Scope,
) -> None:
    """Predict what other settings, more load or more replicas would do, by replaying a recording.

    With no option, it shows the trade between TTFT and TPOT. With no recording, it reads this host's history.

    \b
    Examples:
      otel-llm-inference tune --slo ttft.p95=600ms,tpot.p95=35ms recordings/20260101-120000
      otel-llm-inference tune --last 1h
      otel-llm-inference tune --set max_num_seqs=256 --load 1.5 recordings/20260101-120000
    """
    from otel_llm_inference.report.analysis import remedies
    from otel_llm_inference.report.analysis.tuning import settings, tuner
    from otel_llm_inference.report.errors import CannotReport
    from otel_llm_inference.report.output import terminal, tuning

    if math.isnan(load):
        raise click.BadParameter("nan is not a number.", param_hint="--load")
    wanted = objectives_of(slo)
    try:
        question = tuner.Question(
            dict(settings.parse(it) for each in changes for it in each.split(",")), load, replicas, wanted
        )
        recorded = scope.read(paths)
        answer = tuner.answer(recorded, question)
    except settings.BadSetting as error:
        raise click.BadParameter(printable(str(error)), param_hint="--set") from None
    except CannotReport as error:
        raise Failure(str(error)) from error
    for warning in [*recorded.warnings, *[remedies.END_RUNAWAYS] * recorded.outputs.is_mostly_runaway]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    if as_json:
        json.dump(tuning.as_json(answer), sys.stdout, indent=2)
        sys.stdout.write("\n")
    else:
        tuning.show(terminal.open_console(), answer)
