"""Builds the stack's servers for the tests, in a cache outside the checkout.

Needs Go, micromamba for Compose, and apt for the servers that users may have in place of ours. It exits with 3
where one of them is needed and missing.

python3 scripts/servers.py [NAME...]    build them if need be, and print their paths
"""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import CACHE, CHECKOUT

COLLECTOR = CHECKOUT / "tests/e2e/stack/collector"
# These are the releases in docker-compose.yml: Prometheus 3.N is the module v0.3N, and Jaeger 2.N is v1.(N+63).
PROMETHEUS = "github.com/prometheus/prometheus@v0.316.0"
JAEGER = "github.com/jaegertracing/jaeger@v1.75.0"
MODULES = {"jaeger": JAEGER, "prometheus": PROMETHEUS, "promtool": PROMETHEUS}
COMPOSE = "docker-compose=5.5.1"
# Unpacked and not installed, since a package would start its server on the default port.
DEBIAN = {"prometheus-2": "prometheus", "victoria-metrics": "victoria-metrics"}
NAMES = (*MODULES, *DEBIAN, "collector", "docker-compose")
# A test needs a short build more than a fast server. The tag leaves out Prometheus's cloud discovery.
QUICKLY = ("-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w", "-tags=remove_all_sd")
MISSING_TOOL = 3


def _run(*command: str | Path, folder: Path = CACHE) -> str:
    if not shutil.which(command[0]):
        print(f"{command[0]} is not installed.", file=sys.stderr)
        sys.exit(MISSING_TOOL)
    variables = {**os.environ, "GOWORK": "off", "CGO_ENABLED": "0"}
    return subprocess.check_output(command, cwd=folder, env=variables, text=True)


def _recipe(name: str) -> bytes:
    if name == "collector":
        return b"".join(path.read_bytes() for path in sorted(COLLECTOR.iterdir()))
    return (MODULES | DEBIAN).get(name, COMPOSE).encode()


def _unpack(package: str, program: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            _run("apt-get", "download", "-qq", package, folder=folder)
        except subprocess.CalledProcessError:
            print(f"apt cannot download {package}. Try apt-get update.", file=sys.stderr)
            sys.exit(MISSING_TOOL)
        _run("dpkg-deb", "--extract", *folder.glob("*.deb"), ".", folder=folder)
        shutil.copy(folder / "usr/bin" / package, program)


def _build(name: str, program: Path) -> None:
    if name == "collector":
        _run("go", "build", *QUICKLY, "-o", program, ".", folder=COLLECTOR)
    elif name in MODULES:
        # Built inside its own module, so with the very dependencies of the release.
        source = Path(json.loads(_run("go", "mod", "download", "-json", MODULES[name]))["Dir"])
        _run("go", "build", *QUICKLY, "-o", program, f"./cmd/{name}", folder=source)
    elif name in DEBIAN:
        _unpack(DEBIAN[name], program)
    else:
        prefix = program.parent / "conda"
        _run("micromamba", "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge", COMPOSE)
        program.symlink_to(prefix / "bin" / name)


def ensure(name: str) -> Path:
    home = CACHE / "servers" / f"{name}-{hashlib.sha256(_recipe(name)).hexdigest()[:12]}"
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / name).exists():
            print(f"Building {name} in {home} ...", file=sys.stderr, flush=True)
            unfinished = home / "unfinished"
            unfinished.unlink(missing_ok=True)
            _build(name, unfinished)
            unfinished.rename(home / name)
    return home / name


def main(names: list[str]) -> None:
    for name in names or NAMES:
        if name not in NAMES:
            sys.exit(f"There is no server {name!r}. There are: {', '.join(NAMES)}.")
        print(ensure(name), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
