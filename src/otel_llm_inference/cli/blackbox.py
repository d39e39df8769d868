"""`otel-llm-inference blackbox`."""

from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.log import printable
from otel_llm_inference.report.gc_pause import without_collections


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(1, 500), default=3, show_default=True, help="How many steps to print.")
@without_collections()
def blackbox(folder: Path | None, steps: int) -> None:
    """Print a crashed or stalled engine's last steps, KV layout and settings.

    DIR is a record, or a folder of records, of which the newest is printed. A running engine's journals
    are printed only if there is no record. The default is OTEL_LLM_INFERENCE_BLACKBOX_DIR, or this user's
    black box, with OTEL_LLM_INFERENCE_JOURNAL_DIR if that is set.

    \b
    Example:
      otel-llm-inference blackbox --steps 10
    """
    from otel_llm_inference import settings
    from otel_llm_inference.blackbox import location, record, text

    chosen = settings.read()
    roots = {folder} if folder else {location.path(chosen), location.of_journals(chosen)}
    folder = folder or location.path(chosen)
    try:
        records = {each for root in roots for each in record.find(root)}
        found = sorted(records, key=lambda each: (not record.is_running(each), record.recency(each), each))
        if not found:
            raise Failure(f"{folder} has no black box record" if folder.exists() else f"{folder} does not exist")
        newest = record.load(found.pop())
    except (OSError, ValueError) as error:
        raise Failure(str(error)) from error
    if not newest.journals:
        raise Failure(f"{newest.folder} cannot be read: {'; '.join(newest.problems)}")
    for problem in newest.problems:
        click.echo(printable(f"Warning: {problem}"), err=True)
    try:
        rendered = text.render(newest, steps, record.is_running(newest.folder))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Failure(f"{newest.folder} cannot be read: a journal's values make no sense ({error})") from error
    click.echo(rendered)
    if found:
        click.echo("\n".join(["", "Other records", *(printable(f"  {each}") for each in reversed(found))]))
