"""How a command ends when it cannot do its work."""

import os
import signal
import sys
import traceback
from typing import Any

import click

from otel_llm_inference.log import printable


class Failure(click.ClickException):
    """Exits 2 by default, as a usage error does: 1 is kept for a check that ran and found a problem."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]


class Commands(click.Group):
    """Left to Python and click, each of these endings would exit 1 too."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit would fail again
            sys.exit(128 + signal.SIGPIPE)
        except MemoryError:
            message = "Out of memory. Give it more, or give it less to read."  # raised once the data is let go
        except OSError as error:
            message = f"{error}."
        except Exception:
            traceback.print_exc()
            message = "This is a fault in otel-llm-inference."
        raise Failure(message)
