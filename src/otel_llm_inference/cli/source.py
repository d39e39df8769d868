"""What a command reads: the recordings that it names, or else this host's history, whole or in a window."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from otel_llm_inference.log import printable

if TYPE_CHECKING:
    from otel_llm_inference.report.load.selection import Chosen
    from otel_llm_inference.report.load.window import Window
    from otel_llm_inference.report.model.recorded import Recorded

launch_option = click.option(
    "--launch",
    "launches",
    multiple=True,
    metavar="NAME",
    help="Which launch of the history, or `all`.  [default: the newest with requests]",
)


class Scope(NamedTuple):
    """The options that choose a window and launches."""

    window: "Window"
    launches: tuple[str, ...]

    @property
    def is_narrowed(self) -> bool:
        return bool(self.launches) or self.window != type(self.window)()

    def _check(self, paths: Sequence[Path]) -> None:
        if paths and self.launches:
            raise click.UsageError("--launch chooses in the history, so give no recording with it.")

    def chosen(self, paths: Sequence[Path] = ()) -> "Chosen":
        from otel_llm_inference.report.load import history, reading

        self._check(paths)
        found = reading.choose(paths, self.window) if paths else history.History().choose(self.window, self.launches)
        say(found.notes)
        return found

    def read(self, paths: Sequence[Path], has_details: bool = True) -> "Recorded":
        from otel_llm_inference.report.load import history, reading

        self._check(paths)
        recorded = reading.read(paths, self.window, has_details) if paths else history.read(self.chosen(), has_details)
        still_open = (each for each in recorded.still_open.values() if each.running or each.waiting)
        say([f"Requests still open at its end are left out: {each}." for each in still_open])
        return recorded

    def read_for(self, id: str, paths: Sequence[Path]) -> "Recorded":
        """As much as it takes to explain that request."""
        from otel_llm_inference.report.load import lookup

        self._check(paths)
        if paths:
            return lookup.in_recording(id, paths, self.window)
        recorded, notes = lookup.in_history(id, self.window, self.launches)
        say(notes)
        return recorded


def say(notes: Sequence[str]) -> None:
    for each in notes:
        click.echo(printable(each), err=True)


def scoped(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of a `Scope`, as its argument `scope`."""

    @click.option("--last", metavar="LENGTH", help="Only the requests that ended in the last 90s, 10m or 1h.")
    @click.option("--since", metavar="TIME", help="Only those that ended after 14:05, 2026-01-31T14:05Z, or 20m ago.")
    @click.option("--until", metavar="TIME", help="Only those that ended by then.")
    @launch_option
    @functools.wraps(command)
    def with_scope(
        last: str | None, since: str | None, until: str | None, launches: tuple[str, ...], **others: Any
    ) -> None:
        from otel_llm_inference.report.load import window

        try:
            scope = Scope(window.parse(last, since, until), launches)
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
        command(scope=scope, **others)

    return with_scope
