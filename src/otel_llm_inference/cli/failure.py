"""How a command ends when it cannot do its work."""

import click

from otel_llm_inference.log import printable


class Failure(click.ClickException):
    """Exits 2 by default, as a usage error does: 1 is kept for a check that ran and found a problem."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]
