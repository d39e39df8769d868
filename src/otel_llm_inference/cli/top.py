"""`otel-llm-inference top`."""

import json
import time
from pathlib import Path

import click

from otel_llm_inference.log import printable
from otel_llm_inference.report.gc_pause import without_collections

REFRESH_SECONDS = 1


@click.command()
@click.option("--once", is_flag=True, help="Print one view, with every request, and exit.")
@click.option("--json", "as_json", is_flag=True, help="Print that as JSON.")
@click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path), metavar="[DIR]"
)
def top(once: bool, as_json: bool, folder: Path | None) -> None:
    """Show this host's engines live: their pools, their loops, and each request with what it waits for.

    It reads their journals, and costs them nothing. Ctrl-C ends it. Run it as the engine's user.
    DIR is where the journals
    are, if the engine has an OTEL_LLM_INFERENCE_JOURNAL_DIR that this shell does not.

    \b
    Examples:
      otel-llm-inference top
      kubectl exec -it my-engine -- otel-llm-inference top
    """
    from rich.console import RenderableType
    from rich.live import Live

    from otel_llm_inference import settings
    from otel_llm_inference.report.output.terminal import open_console, plain
    from otel_llm_inference.top import snapshot, view
    from otel_llm_inference.top.watching import Host

    host, console = Host(settings.read(), folder), open_console()
    nothing = f"No engine is running with journals in {' or '.join(map(str, host.roots))}."

    def draw(lines: int | None) -> RenderableType:
        host.update(now := time.monotonic_ns())
        engines = snapshot.of_host(host, now)["engines"]
        return view.render(engines, lines, console.width) if engines else plain(nothing)

    with without_collections():
        host.update(time.monotonic_ns())  # the first reading takes a while, and is out of date when it ends
    if as_json:
        host.update(now := time.monotonic_ns())
        click.echo(json.dumps(found := snapshot.of_host(host, now), indent=2))
        if not found["engines"]:
            click.echo(printable(nothing), err=True)
    elif once or not console.is_terminal:
        console.print(draw(None))
    else:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(draw(console.height), refresh=True)
                time.sleep(REFRESH_SECONDS)
