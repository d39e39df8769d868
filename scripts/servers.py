"""Builds the stack's servers for the tests, in a cache outside the checkout.

Needs Go, and micromamba for Compose. It exits with 3 where one of them is needed and missing.

python3 scripts/servers.py [NAME...]    build them if need be, and print their paths
"""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from environments import CACHE, CHECKOUT

COLLECTOR = CHECKOUT / "tests/e2e/stack/collector"
# These are the releases in docker-compose.yml: Prometheus 3.N is the module v0.3N, and Jaeger 2.N is v1.(N+63).
PROMETHEUS = "github.com/prometheus/prometheus@v0.316.0"
JAEGER = "github.com/jaegertracing/jaeger@v1.75.0"
MODULES = {"jaeger": JAEGER, "prometheus": PROMETHEUS, "promtool": PROMETHEUS}
COMPOSE = "docker-compose=5.5.1"
NAMES = (*MODULES, "collector", "docker-compose")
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
    return MODULES.get(name, COMPOSE).encode()


def _build(name: str, program: Path) -> None:
    if name == "collector":
        _run("go", "build", *QUICKLY, "-o", program, ".", folder=COLLECTOR)
    elif name in MODULES:
        # Built inside its own module, so with the very dependencies of the release.
        source = Path(json.loads(_run("go", "mod", "download", "-json", MODULES[name]))["Dir"])
        _run("go", "build", *QUICKLY, "-o", program, f"./cmd/{name}", folder=source)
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
