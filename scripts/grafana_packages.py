"""Installs Grafana's JavaScript libraries for the tests, in a cache outside the checkout. Needs Node.js 20 and npm.

python3 scripts/grafana_packages.py          install them if need be, and print their folder
python3 scripts/grafana_packages.py --pin    turn requirements/grafana/package.json into its package-lock.json
"""

import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import CACHE, REQUIREMENTS

WANTED, PINS = (REQUIREMENTS / "grafana" / name for name in ("package.json", "package-lock.json"))
# Some of the libraries' own dependencies still ask for an older React than the libraries do.
_OPTIONS = "--legacy-peer-deps", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"
_ADDRESSES = "resolved", "funding", "deprecated"


def _npm(folder: Path, *arguments: str) -> None:
    if not shutil.which("npm"):
        sys.exit("npm is not installed.")
    subprocess.run(["npm", *arguments, *_OPTIONS], check=True, stdout=sys.stderr, cwd=folder)


def ensure() -> Path:
    home = CACHE / f"grafana-{hashlib.sha256(WANTED.read_bytes() + PINS.read_bytes()).hexdigest()[:12]}"
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "finished").exists():
            print(f"Installing Grafana's libraries in {home} ...", file=sys.stderr, flush=True)
            for path in WANTED, PINS:
                shutil.copy(path, home)
            _npm(home, "ci")
            (home / "finished").touch()
    return home / "node_modules"


def pin() -> None:
    """The pins keep versions and hashes but no addresses, so that they install from any mirror."""
    with tempfile.TemporaryDirectory() as temporary:
        shutil.copy(WANTED, temporary)
        _npm(Path(temporary), "install", "--package-lock-only")
        pins = json.loads((Path(temporary) / PINS.name).read_text())
    for package in pins["packages"].values():
        for key in _ADDRESSES:
            package.pop(key, None)
    PINS.write_text(json.dumps(pins, indent=2) + "\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--pin"]:
        pin()
    else:
        print(ensure())
