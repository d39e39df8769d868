"""`otel-llm-inference stack`, which copies the Compose stack and the Kubernetes manifests out of the package."""

import os
import shlex
from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.log import printable

_PARTS = ("docker-compose.yml", "collector-config", "dashboards", "kubernetes", "server-config")
_PACKAGE = Path(__file__).parents[1]


def _originals() -> dict[Path, Path]:
    # A wheel has them inside the package, and an editable install leaves them at the checkout's root.
    for home in _PACKAGE / "stack", _PACKAGE.parents[1]:
        if all((home / part).exists() for part in _PARTS):
            found = (each for part in _PARTS for each in (home / part, *sorted((home / part).rglob("*"))))
            return {each.relative_to(home): each for each in found if each.is_file()}
    raise FileNotFoundError(f"{_PACKAGE / 'stack'} is incomplete: install otel-llm-inference again")


def _write_files(folder: Path) -> int:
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


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def stack(folder: Path) -> None:
    """Write the files that run Grafana, Jaeger, Prometheus and a collector.

    DIR gets docker-compose.yml, the dashboards, each server's configuration and, in kubernetes/, manifests for an
    engine and a gateway. If any of those files is there already, nothing is written.

    \b
    Example:
      otel-llm-inference stack monitoring && cd monitoring && docker compose up -d
    """

    try:
        count = _write_files(folder)
    except OSError as error:
        raise Failure(str(error)) from error
    click.echo(printable(f"Wrote {count} files. Start with: cd {shlex.quote(str(folder))} && docker compose up -d"))
