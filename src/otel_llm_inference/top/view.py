"""A snapshot in a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.text import Text

from otel_llm_inference.log import printable
from otel_llm_inference.report import labels
from otel_llm_inference.report.output.terminal import plain
from otel_llm_inference.report.wording import duration, figure, rate, share, shortened, shortened_id

BAR_CELLS = 30
HEAD_LINES = 10
MIN_ID_CELLS = 12
LONG_SECONDS = 2  # in one step, or between two
_WORDS = "state", "tenant", "waiting_for"
_COLUMNS = {
    "state": ("State", ""),
    "age_seconds": ("Age", "s"),
    "prompt_tokens": ("Prompt", ""),
    "output_tokens": ("Output", ""),
    "blocks": ("KV blocks", ""),
    "tenant": ("Tenant", ""),
    "waiting_for": ("Waits for", ""),
}


def render(engines: Sequence[Mapping[str, Any]], lines: int | None, width: int) -> RenderableType:
    """With no number of lines, every request is listed."""
    rows = None if lines is None else max(2, lines // len(engines) - HEAD_LINES)
    return Group(*(part for engine in engines for part in _engine(engine, rows, width)))


def _engine(engine: Mapping[str, Any], rows: int | None, width: int) -> Iterator[RenderableType]:
    process = f", process {engine['pid']}" if engine["pid"] else ""
    yield plain(f"{engine['name']} {engine['version']}, {shortened(engine['model'], 80)}{process}", "bold")
    seconds, activity = engine["activity_seconds"] or 0, engine["activity"]
    doing = f"step {engine['step']:,}" if activity == "step" else activity
    is_long = seconds >= LONG_SECONDS
    loop = labels.shares(engine["loop"], labels.ACTIVITIES, 1)
    yield (
        plain("Loop       ", "dim")
        + plain(doing + f" for {duration(seconds)}" * is_long, "bold red" * is_long)
        + plain(loop and f"; last 5 s: {loop}")
    )
    for server in engine["blocked_servers"]:
        words = f"process {server['pid']} frozen for {duration(server['seconds'])}: its event loop is {server['state']}"
        yield plain("Server     ", "dim") + plain(words, "bold red")
    for tier, pool in engine["pool"].items():
        retained = engine["retained_blocks"] * (tier == "device")
        held = plain(f"; finished requests hold {retained:,}" * bool(retained), "yellow")
        yield plain("CPU blocks " if tier == "host" else "KV blocks  ", "dim") + plain(_pool(pool)) + held
    tokens = f"{rate(engine['output_tokens_per_second'])} output, {rate(engine['prefill_tokens_per_second'])} prefill"
    yield plain("Tokens/s   ", "dim") + plain(tokens)
    if engine["running"] is not None:
        yield plain("Requests   ", "dim") + plain(f"{engine['running']:,} running, {engine['waiting']:,} waiting")
    if engine["requests"]:
        yield from _requests(engine["requests"], rows, width)
    if unlisted := engine["unlisted_requests"]:
        yield plain(f"{unlisted:,} more have waited since before the oldest event that is still on record", "yellow")
    yield plain("")


def _pool(pool: Mapping[str, int]) -> str:
    whole = sum(pool.values())
    active, cached = (round(BAR_CELLS * pool[state] / (whole or 1)) for state in ("active", "cached"))
    bar = ("#" * active + "." * cached).ljust(BAR_CELLS)[:BAR_CELLS]
    in_use = f"{pool['active']:,} of {whole:,} in use ({share(pool['active'], whole)})"
    return f"[{bar}] {in_use}, {pool['cached']:,} more in the prefix cache"


def _requests(requests: Sequence[Mapping[str, Any]], rows: int | None, width: int) -> Iterator[RenderableType]:
    waiting, running = ([each for each in requests if bool(each["waiting_for"]) is it] for it in (True, False))
    if rows is not None:  # the oldest of both kinds
        running = running[: max(rows // 2, rows - len(waiting))]
        waiting = waiting[: rows - len(running)]
    shown = [
        *running,
        *({**it, "waiting_for": labels.WAITS.get(it["waiting_for"], it["waiting_for"])} for it in waiting),
    ]
    fields = [name for name in _COLUMNS if any(each[name] is not None for each in shown)]
    cells = {name: [_COLUMNS[name][0], *(_cell(each[name], _COLUMNS[name][1]) for each in shown)] for name in fields}
    room = max(MIN_ID_CELLS, width - sum(max(map(len, column)) + 2 for column in cells.values()))
    ids = ["Request", *(shortened_id(printable(each["id"]), room) for each in shown)]
    columns = [_padded(ids, True), *(_padded(column, name in _WORDS) for name, column in cells.items())]
    styles = ["dim", *("yellow" * bool(each["waiting_for"]) for each in shown)]
    # Rich's own table takes half a millisecond for each row.
    table = Text("\n", no_wrap=True, overflow="ellipsis")
    yield table.join(map(plain, map("  ".join, zip(*columns, strict=True)), styles))
    if len(shown) < len(requests):
        yield plain(f"and {len(requests) - len(shown):,} more", "dim")


def _cell(value: str | float | None, unit: str) -> str:
    return shortened_id(printable(value), 14) if isinstance(value, str) else figure(value, unit)


def _padded(column: Sequence[str], is_left_aligned: bool) -> list[str]:
    lengths = [*map(cell_len, column)]
    width = max(lengths)
    gaps = (" " * (width - each) for each in lengths)
    return [text + gap if is_left_aligned else gap + text for text, gap in zip(column, gaps, strict=True)]
