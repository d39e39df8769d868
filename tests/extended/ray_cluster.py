"""A Ray cluster on loopback, started with plain `ray start` and none of our variables.

It has one node: in the mode that keeps Ray on 127.0.0.1, it takes no second.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support.launching import QUIET, RIG, free_port, programs_of, wait_until


@contextlib.contextmanager
def cluster(environment, devices, own_variables=None, prefix=()):
    """Yields the variables that a program needs in order to use it, and a way to read its logs."""
    python, port = programs_of(environment) / "python", free_port()
    home = Path(tempfile.mkdtemp(prefix="ray"))  # short, since its sockets' paths are limited
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    shared = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps it on 127.0.0.1
        "RAY_worker_niceness": "0",  # or a busy machine starves them
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(home),
        "PYTHONPATH": str(RIG),
    }
    command = [*prefix, python, "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}"]
    command += ["--node-ip-address=127.0.0.1", "--disable-usage-stats", "--include-dashboard=false", "--no-monitor"]
    command += ["--num-cpus=2", f"--num-gpus={devices}", "--object-store-memory=80000000"]
    command += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
    chosen = {name: value for name, value in os.environ.items() if "OTEL_" not in name and name != "RAY_ADDRESS"}
    chosen |= QUIET | shared | {"HOME": str(home), "PYTHONUNBUFFERED": "1"} | (own_variables or {})
    log = home / "node.txt"
    with log.open("w") as output:
        node = subprocess.Popen(command, env=chosen, stdout=output, stderr=output, start_new_session=True)

    def logs():
        files = (path for path in home.glob("ray/session_latest/logs/**/*") if path.is_file())
        return "".join(path.read_text(errors="replace") for path in files)

    try:
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, "Ray")
        assert node.poll() is None, log.read_text()
        yield SimpleNamespace(variables=shared | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, logs=logs)
    finally:
        node.terminate()  # `--block` then stops its own children
        with contextlib.suppress(subprocess.TimeoutExpired):
            node.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)
        shutil.rmtree(home, ignore_errors=True)
