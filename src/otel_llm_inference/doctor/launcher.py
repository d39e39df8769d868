"""What `opentelemetry-instrument` would load here."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec

from otel_llm_inference.doctor import Check
from otel_llm_inference.otel_setup import injected_sdk, sdk_setup
from otel_llm_inference.recording.command import LAUNCHER

OUR_NAME = "llm_inference"
_ROLES = {"distro": "takes OpenTelemetry's defaults from", "configurator": "sets up the OpenTelemetry SDK with"}
_DISABLED = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"


def checks() -> Iterator[Check]:
    """Also applies the winning distro's defaults to this process's environment, as the launcher would."""
    yield _on_path()
    if injected := injected_sdk.folders(sys.path):
        yield from map(_injected, injected)
    elif (start_up := find_spec("opentelemetry.instrumentation.auto_instrumentation")) and start_up.origin:
        folder = os.path.dirname(start_up.origin)
        yield Check("detail", f"if you cannot put it in front of the engine's command, set PYTHONPATH={folder}")
    yield _instrumentor()
    distro, check = _winner("distro", "OTEL_PYTHON_DISTRO")
    yield check
    yield _winner("configurator", "OTEL_PYTHON_CONFIGURATOR")[1]
    if distro:
        try:
            distro.load()().configure()
        except Exception as error:
            fix = f"Fix or uninstall it, or set OTEL_PYTHON_DISTRO={OUR_NAME}."
            yield Check("problem", f"The distro {distro.name} fails, which stops all instrumentation: {error!r}", fix)


def _on_path() -> Check:
    found, beside = shutil.which(LAUNCHER), shutil.which(LAUNCHER, path=os.path.dirname(sys.executable))
    if not found and not beside:
        return Check("problem", f"{LAUNCHER} is not on PATH.", "Reinstall opentelemetry-instrumentation.")
    if beside and not (found and os.path.samefile(found, beside)):
        text = f"{LAUNCHER} on PATH is {found}, of another environment" if found else f"{LAUNCHER} is not on PATH"
        return Check("note", f"{text}; `run` finds the right one.", f"To call it yourself, use {beside}.")
    return Check("ok", f"the launcher is {found}")


def _injected(folder: str) -> Check:
    text = (
        f"PYTHONPATH puts OpenTelemetry SDK {injected_sdk.version_in(folder)}, in {folder}, ahead of ours, as the "
        "OpenTelemetry Operator does. The engine uses that one, and our reporter the one installed with us."
    )
    fix = "An older one breaks the gRPC exporter of vLLM's own tracing. If you need that, inject a newer image."
    return Check("note", text, fix)


def _instrumentor() -> Check:
    if sdk_setup.is_disabled():
        return Check("problem", "OTEL_SDK_DISABLED is true, so nothing is recorded.", "Unset OTEL_SDK_DISABLED.")
    if off := {OUR_NAME, "*"}.intersection(map(str.strip, os.environ.get(_DISABLED, "").split(","))):
        return Check("problem", f"{_DISABLED} turns our instrumentor off.", f"Take {min(off)} out of it.")
    if OUR_NAME not in entry_points(group="opentelemetry_instrumentor").names:
        return Check("problem", "Our instrumentor is not registered.", "Install otel-llm-inference with pip or uv.")
    return Check("ok", f"it loads our instrumentor, {OUR_NAME}, which hooks the engine")


def _winner(role: str, variable: str) -> tuple[EntryPoint | None, Check]:
    """The launcher takes the one that the variable names, or else the first that it finds."""
    installed, wanted = list(entry_points(group=f"opentelemetry_{role}")), os.environ.get(variable)
    names = [each.name for each in installed]
    winner = next((each for each in installed if wanted in (None, each.name)), None)
    if winner is None:
        text = f"{variable} is {wanted!r}, which is not installed" if wanted is not None else f"No {role} is installed"
        return None, Check("problem", f"{text}.", f"Set {variable} to one of: {', '.join(names) or OUR_NAME}.")
    text = f"it {_ROLES[role]} the {role} {winner.name}"
    if losers := [name for name in names if name != winner.name]:
        text += f", ahead of {', '.join(losers)} " + (f"by {variable}" if wanted else "by the order of installation")
    if winner.name == OUR_NAME:
        return winner, Check("ok", text)
    return winner, Check("note", f"{text}. Our signals are still sent.", f"To use ours, set {variable}={OUR_NAME}.")
