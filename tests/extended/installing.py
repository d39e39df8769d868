"""Builds, installs and resolves the package with uv, outside the checkout."""

import os
import re
import runpy
import subprocess

from support.launching import CHECKOUT, PATIENCE_SECONDS, QUIET

PROJECT = CHECKOUT / "pyproject.toml"
_environments = runpy.run_path(str(CHECKOUT / "scripts/environments.py"))


def call(*command, folder=None, variables=None, check=True):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "OTEL_", "PYTHON"))}
    chosen = inherited | QUIET | (variables or {})
    done = subprocess.run(command, cwd=folder, env=chosen, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert not (check and done.returncode), done.stdout[-20000:] + done.stderr[-5000:]
    return done


def uv(*arguments, variables=None, **options):
    variables = _environments["uv_variables"]() | (variables or {})
    return call(_environments["uv_program"](), *arguments, variables=variables, **options)


def built_for(python, folder, variables=None):
    """uv builds the sdist, and the wheel from that."""
    uv("build", "--python", python, "--out-dir", folder, CHECKOUT, variables=variables)
    [wheel] = folder.glob("*.whl")
    return wheel


def pins(text):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))


class Environment:
    def __init__(self, folder, python):
        uv("venv", "--python", python, folder)
        self.programs = folder / "bin"
        self.python = self.programs / "python"
        [self.packages] = folder.glob("lib/python*/site-packages")

    def install(self, *arguments):
        uv("pip", "install", "--python", self.python, *arguments)

    def versions(self):
        return pins(uv("pip", "freeze", "--python", self.python).stdout)
