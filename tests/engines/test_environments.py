"""Runs the folders named for an environment, whose tests import an engine, in that engine's environment."""

import os
import subprocess

import pytest

from support.launching import CHECKOUT, QUIET, programs_of

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("folder", sorted((CHECKOUT / "tests/engines").glob("[a-z]*/")), ids=lambda folder: folder.name)
def test_folder(folder, tmp_path):
    python = programs_of(folder.name) / "python"
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "OTEL_"))}
    command = [python, "-m", "pytest", "-q", "--basetemp", tmp_path, "-p", "no:cacheprovider", folder]
    result = subprocess.run(command, cwd=CHECKOUT, env=variables | QUIET, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
    assert "skipped" not in result.stdout.splitlines()[-1]
