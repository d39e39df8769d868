"""`otel-llm-inference doctor`."""

import sys

import click


@click.command()
@click.option("--hooks", is_flag=True, help="List every hook, and not only those in doubt.")
def doctor(hooks: bool) -> None:
    """Find out why no telemetry shows, and how to fix it.

    Checks the installed engines and our hooks in their source, the launcher, the settings, and whether the
    endpoint (localhost:4318, if none is set) accepts a test span. Run it with the engine's Python and variables;
    it needs no device. Exits 1 on a problem.

    \b
    Example:
      OTEL_EXPORTER_OTLP_ENDPOINT=http://collector:4318 otel-llm-inference doctor
    """
    from otel_llm_inference.doctor.terminal import examine

    sys.exit(1 if examine(hooks) else 0)
