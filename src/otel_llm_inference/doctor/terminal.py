"""Runs the checks, and prints each as it is known."""

import os
import platform
import sys

from otel_llm_inference import settings
from otel_llm_inference.doctor import configuration, engines, launcher, variables
from otel_llm_inference.log import logger
from otel_llm_inference.report.output.terminal import open_console, plain, show_row
from otel_llm_inference.report.wording import counted
from otel_llm_inference.version import __version__

_LABELS = {"ok": ("  ok", "green"), "note": ("  note", "yellow"), "problem": ("  PROBLEM", "bold red")}


def examine(every_hook: bool, offline: bool) -> int:
    """Return the number of problems."""
    console, problems = open_console(), 0
    title = f"otel-llm-inference {__version__}, Python {platform.python_version()} at {sys.executable}"
    console.print(plain(title), soft_wrap=True)
    given = dict(os.environ)
    with configuration.overheard(logger) as complaints:
        chosen = settings.read()
        variables.correct_all()
    still_given = {name: value for name, value in given.items() if name in os.environ}
    # These are generators, which run in this order: the launcher's distro sets defaults for the two after it.
    sections = {
        "Engines": engines.checks(chosen, every_hook),
        "Launcher": launcher.checks(),
        "Settings": configuration.checks(chosen, complaints, still_given),
        "Endpoint": configuration.exporter_checks(given, offline),
    }
    for heading, checks in sections.items():
        console.print(f"\n{heading}", style="bold")
        for check in checks:
            show_row(console, plain(*_LABELS.get(check.state, ("", ""))), check.text)
            if check.fix:
                show_row(console, plain("      Fix:", "green"), check.fix)
            problems += check.state == "problem"
    console.print(f"\n{counted(problems, 'problem')}." if problems else "\nNo problem found.", style="bold")
    return problems
