"""`otel-llm-inference doctor`."""

import sys

import click


@click.command()
@click.option("--hooks", is_flag=True, help="List every hook, and not only those in doubt.")
@click.option("--offline", is_flag=True, help="Open no socket and send nothing, as when an image is built.")
def doctor(hooks: bool, offline: bool) -> None:
    """Find out why no telemetry shows, and how to fix it.

    Checks the installed engines and our hooks in their source, the launcher, the settings, and whether the
    endpoint (localhost:4318, if none is set) accepts a test span. Run it with the engine's Python and variables;
    it needs no device. Exits 1 on a problem.

    \b
    Examples:
      OTEL_EXPORTER_OTLP_ENDPOINT=http://collector:4318 otel-llm-inference doctor
      otel-llm-inference doctor --offline
    """
    from otel_llm_inference.doctor.terminal import examine

    sys.exit(1 if examine(hooks, offline) else 0)
