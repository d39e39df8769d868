"""Runs the folders named for an environment, whose tests import an engine, in that engine's environment."""

import os
from pathlib import Path

import pytest

from engines import relay
from support.launching import QUIET, programs_of

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("run", relay.runs(Path(__file__).parents[2]), ids=lambda run: run.id)
def test_process(run, request, tmp_path):
    """Passes if the process ran to its end. Each test in it is then reported under its own name."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "OTEL_", "_OTEL_"))}
    relay.execute(request.node, run, programs_of(run.environment) / "python", variables | QUIET, tmp_path)
