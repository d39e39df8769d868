"""Builds, installs and resolves the package with uv, outside the checkout."""

import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

from support.launching import CHECKOUT, PATIENCE_SECONDS, QUIET

_uv_program = runpy.run_path(str(CHECKOUT / "scripts/environments.py"))["uv_program"]


def call(*command, folder=None, variables=None, check=True):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "OTEL_", "PYTHON"))}
    chosen = inherited | QUIET | (variables or {})
    done = subprocess.run(command, cwd=folder, env=chosen, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert not (check and done.returncode), done.stdout[-20000:] + done.stderr[-5000:]
    return done


def uv(*arguments, **options):
    path = [os.environ["PATH"]]
    if shutil.which("pyenv"):  # its shims hide the versions that are not active
        path += map(str, Path(call("pyenv", "root").stdout.strip()).glob("versions/3.1*/bin"))
    variables = {"UV_SYSTEM_CERTS": os.environ.get("UV_SYSTEM_CERTS", "1"), "PATH": os.pathsep.join(path)}
    return call(_uv_program(), *arguments, variables=variables, **options)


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
