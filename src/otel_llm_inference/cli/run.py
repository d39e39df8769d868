"""`otel-llm-inference run`."""

import sys
import traceback
from contextlib import suppress
from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new or empty folder for the recording.  [default: a new folder under ./recordings]",
)
@click.option(
    "--max-megabytes",
    type=click.IntRange(min=1),
    default=64,  # the report at the end holds every request in memory
    show_default=True,
    metavar="N",
    help="The recording's size cap. Past it, the start and the newest data are kept.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run(out: Path | None, max_megabytes: int, command: tuple[str, ...]) -> None:
    """Run COMMAND instrumented, record its telemetry and print a report.

    The recording is a folder that every command reads, and `save --otlp` turns into OTLP/JSON lines. The report
    goes to stderr. Signals are passed on to COMMAND, and its exit code becomes this command's.

    \b
    Examples:
      otel-llm-inference run -- python serve.py
      otel-llm-inference run --out slow-start -- vllm serve Qwen/Qwen3-0.6B
    """
    from otel_llm_inference.recording.command import CannotRun
    from otel_llm_inference.recording.run import record

    try:
        outcome = record(command, out, max_megabytes << 20)
    except CannotRun as error:
        raise Failure(str(error), error.exit_code) from error
    try:
        from otel_llm_inference.recording import ending

        with suppress(OSError, KeyboardInterrupt):  # a terminal that has hung up, or a user who will not wait
            ending.show(outcome)
    except Exception:
        traceback.print_exc()
    finally:  # nothing that happens to the report may cost the command's exit code
        sys.exit(outcome.exit_code)
