"""`otel-llm-inference explain`."""

import json
import shlex
import sys
from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.cli.source import Scope, scoped
from otel_llm_inference.log import printable


@click.command()
@click.option(
    "--slowest", type=click.IntRange(1, 100_000), metavar="N", help="Explain the N slowest, in place of an ID."
)
@click.option(
    "--by",
    type=click.Choice(["duration", "ttft", "tpot"], case_sensitive=False),
    help="What --slowest ranks by. The default is duration.",
)
@click.option("--jaeger", metavar="URL", help="Ask Jaeger, in place of a recording.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("arguments", nargs=-1, metavar="[ID] [RECORDING]...")
@scoped
def explain(
    slowest: int | None, by: str | None, jaeger: str | None, as_json: bool, arguments: tuple[str, ...], scope: Scope
) -> None:
    """Say where a request's time went, and which other requests took it.

    ID is a response id, a request id or a trace id. With no recording, this host's history is read.
    Exits 2 if there is no such request.

    \b
    Examples:
      otel-llm-inference explain chatcmpl-8f2a
      otel-llm-inference explain --slowest 3 --last 10m
      otel-llm-inference explain chatcmpl-8f2a recordings/20260101-120000
      otel-llm-inference explain --slowest 3 --by ttft --jaeger http://localhost:16686
    """
    if not slowest and not arguments:
        raise click.UsageError("Give a request's ID, or --slowest N.")
    if by and not slowest:
        raise click.UsageError("--by goes with --slowest N.")
    id, paths = ("", arguments) if slowest else (arguments[0].strip(), arguments[1:])
    if jaeger and (paths or scope.is_narrowed):
        raise click.UsageError("--jaeger URL goes with no recording, window or launch.")
    from otel_llm_inference.report.analysis import explanation
    from otel_llm_inference.report.analysis.advisor import Advisor
    from otel_llm_inference.report.errors import CannotReport
    from otel_llm_inference.report.model.figures.latency import KINDS
    from otel_llm_inference.report.output import explanation as output
    from otel_llm_inference.report.output.terminal import open_console

    kind = KINDS[by or "duration"]
    try:
        if jaeger:
            from otel_llm_inference.report.load.jaeger import Jaeger

            source = Jaeger(jaeger)
            recorded, where = source.worst(slowest, kind) if slowest else source.find(id), source.name
        else:
            files, where = [*map(Path, paths)], ", ".join(paths) or "this host's history"
            where = f"that part of {where}" if scope.is_narrowed else where
            recorded = scope.read(files) if slowest else scope.read_for(id, files)
    except CannotReport as error:
        raise Failure(str(error)) from error
    for warning in recorded.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    found = kind.slowest(recorded.requests, slowest) if slowest else explanation.matching(recorded, id)
    untraced = recorded.census.untraced
    if not found:
        problem = "There is no request" + (f" with the id {id[:200]!r}" if not slowest else "")
        problem += f" with a {kind.label}" if slowest and recorded.requests else ""
        hint = f" {untraced:,} of its requests were not traced." if untraced else ""
        hint += "" if paths or jaeger else " `otel-llm-inference top` shows those that have not ended."
        raise Failure(f"{problem} in {where}.{hint}")
    if slowest and untraced:
        click.echo(f"Warning: {untraced:,} requests were not traced, and may have been slower.", err=True)
    explainer = explanation.Explainer(Advisor(recorded))
    if as_json:
        json.dump(output.as_json(explainer, found), sys.stdout, indent=2)
        sys.stdout.write("\n")
    elif slowest:
        output.show_each(open_console(), explainer, found)
    else:
        output.show_named(open_console(), explainer, found)
    if recorded.is_stored and recorded.is_excerpt and explainer.advice(found[0]) and not as_json:
        window = output.window_around(found[0])
        click.echo(f"\nFor a tested fix: otel-llm-inference report {window} {printable(shlex.join(paths))}".rstrip())
