"""`otel-llm-inference save`."""

import os
import sys
from functools import partial
from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.cli.source import Scope, say, scoped


@click.command()
@click.option("--out", required=True, metavar="FILE", help="A new file, or - for standard output.")
@click.option("--otlp", is_flag=True, help="Write OTLP/JSON lines, for other tools.")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[RECORDING]...")
@scoped
def save(out: str, otlp: bool, paths: tuple[Path, ...], scope: Scope) -> None:
    """Save a window of this host's history, or of a recording, as one file that every command reads.

    \b
    Examples:
      otel-llm-inference save --last 10m --out incident.sqlite
      kubectl exec POD -- otel-llm-inference save --last 10m --out - > incident.sqlite
      otel-llm-inference save --otlp --out spans.jsonl recordings/20260101-120000
    """
    from otel_llm_inference.recording import saving
    from otel_llm_inference.report.errors import CannotReport
    from otel_llm_inference.report.load import files
    from otel_llm_inference.report.load.selection import Chosen
    from otel_llm_inference.report.wording import size

    if out == "-" and not otlp and sys.stdout.isatty():
        raise click.UsageError("A recording is not text. Send it to a file, and give `kubectl exec` no -t.")
    try:
        copied = [] if scope.is_narrowed else saving.lines_of_run(paths)
        if copied and not otlp:  # such a file has no place for how the command ended, or for its own telemetry
            raise click.UsageError("Give a window or --otlp. To keep all that `run` recorded, copy its folder.")
        is_all_text = copied and not any(map(files.is_stored, files.find(paths)))
        chosen = Chosen([], [], []) if is_all_text else scope.chosen(paths)
        write = partial(saving.as_otlp, copied=copied) if otlp else saving.as_recording
        if out == "-":
            write(chosen.parts, sys.stdout.buffer)
        else:
            with open(out, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                try:
                    write(chosen.parts, file)
                    file.flush()
                except BaseException:
                    os.unlink(out)  # half a recording would read as a whole one
                    raise
    except FileExistsError:
        raise Failure(f"{out} is there already, and a recording is never overwritten.") from None
    except CannotReport as error:
        raise Failure(str(error)) from error
    where = "standard output" if out == "-" else f"{Path(out).absolute()} ({size(os.path.getsize(out))})"
    say(
        [
            *(f"Warning: {each}" for each in chosen.all_damage),
            f"Saved {saving.summary(chosen.parts, copied)} to {where}.",
        ]
    )
