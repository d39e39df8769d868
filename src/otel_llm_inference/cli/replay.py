"""`otel-llm-inference replay`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.log import printable


def _parse_settings(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        name, is_pair, text = pair.partition("=")
        if not (name and is_pair):
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        settings[name.replace("-", "_")] = value
    return settings


@click.command()
@click.argument("dump", type=click.Path(path_type=Path))
@click.option("--model", metavar="NAME", help="The model to load.  [default: the dump's, if it is on this machine]")
@click.option(
    "--set",
    "settings",
    multiple=True,
    callback=_parse_settings,
    metavar="NAME=VALUE",
    help="An engine setting, in place of the dump's. VALUE is JSON or plain text; null is the default.",
)
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long a step may take before it counts as a hang.",
)
@click.option("--print-steps", is_flag=True, help="Start no engine, and print each step in full as a line of JSON.")
def replay(dump: Path, model: str | None, settings: dict[str, Any], timeout: int, print_steps: bool) -> None:
    """Feed an input dump's requests to a new engine, at the same steps.

    DUMP is a dump's folder, or one of its files. The verdict says whether the batches and the greedy outputs
    matched, and whether a failure came back. Only plain settings are taken from the dump.

    \b
    Exit codes:
      0  the engine ran every step, and all matched
      1  it ran every step, but batches or greedy outputs differed
      2  the dump could not be replayed
      3  the engine failed, died or hung

    \b
    Examples:
      otel-llm-inference replay dumps
      otel-llm-inference replay dumps --model Qwen/Qwen3-0.6B --set enforce_eager=true
    """
    from otel_llm_inference.dump.reader import DumpError
    from otel_llm_inference.dump.replay import run
    from otel_llm_inference.dump.replay.plan import CannotReplay

    try:
        if print_steps:
            _print_steps(dump)
        else:
            sys.exit(run.replay(dump, model, settings, timeout, lambda line: click.echo(printable(line))))
    except (DumpError, CannotReplay) as error:
        raise Failure(str(error)) from error
    except KeyboardInterrupt:  # click's own code for it, 1, would say that batches differed
        sys.exit(130)


def _print_steps(path: Path) -> None:
    from otel_llm_inference.dump import reader

    dump = reader.find(path)
    for remark in dump.remarks:
        click.echo(printable(remark), err=True)
    for event in dump.events():
        if isinstance(event, reader.Step | reader.Forward):
            click.echo(json.dumps(reader.in_full(event, dump.header)))
        elif isinstance(event, reader.Gap):
            click.echo(printable(f"Gap: {event.description}."), err=True)
