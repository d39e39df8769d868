"""The `otel-llm-inference` command. Each command has a module, which imports its work only when it is called."""

import click

from otel_llm_inference.cli.blackbox import blackbox
from otel_llm_inference.cli.compare import compare
from otel_llm_inference.cli.doctor import doctor
from otel_llm_inference.cli.explain import explain
from otel_llm_inference.cli.failure import Commands
from otel_llm_inference.cli.replay import replay
from otel_llm_inference.cli.report import report
from otel_llm_inference.cli.run import run
from otel_llm_inference.cli.save import save
from otel_llm_inference.cli.stack import stack
from otel_llm_inference.cli.top import top
from otel_llm_inference.cli.tune import tune
from otel_llm_inference.version import __version__


@click.group(
    cls=Commands,
    commands=[run, report, explain, tune, compare, save, top, doctor, blackbox, replay, stack],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="otel-llm-inference")
def main() -> None:
    """See inside an LLM inference engine, with no servers to set up.

    \b
    Example:
      otel-llm-inference run -- python serve.py
    """
