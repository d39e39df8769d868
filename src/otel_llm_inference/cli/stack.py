"""`otel-llm-inference stack`."""

import shlex
from pathlib import Path

import click

from otel_llm_inference.cli.failure import Failure
from otel_llm_inference.log import printable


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
    from otel_llm_inference.recording import stack_files

    try:
        count = stack_files.write(folder)
    except OSError as error:
        raise Failure(str(error)) from error
    click.echo(printable(f"Wrote {count} files. Start with: cd {shlex.quote(str(folder))} && docker compose up -d"))
