"""The command's environment, which sends all of its telemetry to the recording and nowhere else."""

import os
import re
import sys
from pathlib import Path

from otel_llm_inference import launch, settings
from otel_llm_inference.capture import startup, wall_clock
from otel_llm_inference.launch import under_run

JOURNAL_DIR_VARIABLE = f"{settings.PREFIX}JOURNAL_DIR"
LOOPBACK = "127.0.0.1"

# These describe another collector, and a signal's own setting would win over the general one that we give.
_OTHER_DESTINATION = re.compile(
    r"OTEL_(PYTHON_)?EXPORTER_OTLP_\w*(ENDPOINT|HEADERS|PROTOCOL|CERTIFICATE|CLIENT_KEY|INSECURE|CREDENTIAL_PROVIDER)"
    r"|OTEL_CONFIG_FILE"
)
_OTHER_LAUNCH = (launch.FOLDER_VARIABLE, startup.IDS_VARIABLE)


def search_path() -> str:
    """PATH as if our virtual environment were active: only a Python that has this package is instrumented."""
    folders = os.get_exec_path()
    beside_python = os.path.dirname(sys.executable)
    return os.pathsep.join(folders if beside_python in folders else [beside_python, *folders])


def for_command(endpoint: str, journals: Path | None, links: Path | None, recording: Path, cap: int) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _OTHER_LAUNCH and not _OTHER_DESTINATION.fullmatch(name)
    }
    return inherited | {
        "PATH": search_path(),
        # The general variable only: vLLM turns on its own tracing when it sees the one for traces.
        "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_METRICS_EXPORTER": "otlp",
        **({JOURNAL_DIR_VARIABLE: str(journals)} if journals else {}),
        # A delta that the size cap removes would be lost to the totals.
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "cumulative",
        wall_clock.RUN_EPOCH_VARIABLE: str(wall_clock.read_epoch()),
        under_run.VARIABLE: str(links or ""),
        under_run.RECORDING_VARIABLE: f"{cap}:{recording.absolute()}",
        "no_proxy": _with_loopback(inherited.get("no_proxy") or inherited.get("NO_PROXY")),
        "NO_PROXY": _with_loopback(inherited.get("NO_PROXY") or inherited.get("no_proxy")),
    }


def _with_loopback(hosts: str | None) -> str:
    if hosts == "*":  # means every host only while it stands alone
        return hosts
    return f"{hosts},{LOOPBACK}" if hosts else LOOPBACK
