"""Copies the Compose stack and the Kubernetes manifests out of the package."""

import os
from pathlib import Path

_PARTS = ("docker-compose.yml", "collector-config", "dashboards", "kubernetes", "server-config")
_PACKAGE = Path(__file__).parents[1]


def _originals() -> dict[Path, Path]:
    # A wheel has them inside the package, and an editable install leaves them at the checkout's root.
    for home in _PACKAGE / "stack", _PACKAGE.parents[1]:
        if all((home / part).exists() for part in _PARTS):
            found = (each for part in _PARTS for each in (home / part, *sorted((home / part).rglob("*"))))
            return {each.relative_to(home): each for each in found if each.is_file()}
    raise FileNotFoundError(f"{_PACKAGE / 'stack'} is incomplete: install otel-llm-inference again")


def write(folder: Path) -> int:
    """Return how many files were written. Everyone may read them, since the containers do not run as root."""
    originals = _originals()
    for name in originals:
        for each in (folder / parent for parent in name.parents):
            if os.path.lexists(each) and not each.is_dir():
                raise NotADirectoryError(f"{each} is not a folder, so nothing was written")
        if os.path.lexists(folder / name):
            raise FileExistsError(f"{folder / name} exists, so nothing was written. Choose another folder.")
    umask = os.umask(0o022)
    try:
        for name, original in originals.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "xb") as copy:
                copy.write(original.read_bytes())
    finally:
        os.umask(umask)
    return len(originals)
