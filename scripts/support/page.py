"""Renders docs/support.md from what was run (engines.toml) and what the source check found (checked.json)."""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs/support.md"
CHECKED = HERE / "checked.json"
RECORDED = tomllib.loads((HERE / "engines.toml").read_text())
_COLUMNS = {"run": "Run", "stand_in": "Stubs or stand-in", "source": "Source only", "missing": "Missing"}


def expand(patterns: list[str]) -> list[str]:
    """`a.{b,c}` is `a.b` and `a.c`."""
    parts = [re.fullmatch(r"([^{]+)(?:\{(.+)\})?", pattern).groups("") for pattern in patterns]
    return [start + end.strip() for start, ends in parts for end in ends.split(",")]


def _folded(names: list[str]) -> str:
    def folded(start: str, ends: list[str]) -> str:
        return f"`{start}.{ends[0]}`" if len(ends) == 1 else f"`{start}.{{{', '.join(ends)}}}`"

    by_start = defaultdict(list)
    for start, _, end in (name.rpartition(".") for name in names):
        by_start[start].append(end)
    return ", ".join(folded(*each) for each in by_start.items())


def _ranges(chosen: list[str], releases: list[str]) -> str:
    runs = [list(run) for is_chosen, run in groupby(releases, chosen.__contains__) if is_chosen]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)


def _checked_cells(row: dict, checkable: list[str], found: dict[str, set[str]]) -> dict[str, str]:
    """A release is under one heading. Where it has only some of the hooks, the others are named under Missing."""
    columns, partly = defaultdict(list), defaultdict(list)
    first = list(found).index(row["readable_from"]) if "readable_from" in row else 0
    for at, (release, there) in enumerate(found.items()):
        absent = [name for name in checkable if name not in there]
        how = next((how for how in ("run", "stand_in") if release in row.get(how, ())), None)
        if at < first or (checkable and absent == checkable):
            if how:
                raise ValueError(f"engines.toml says that {release} ran {row['what']!r}, but it has none of the hooks")
            columns["missing"].append(release)
        elif how or checkable:
            columns[how or "source"].append(release)
            for name in absent:
                partly[name].append(release)
    cells = {column: _ranges(columns[column], list(found)) for column in _COLUMNS}
    together = defaultdict(list)
    for name, releases in partly.items():
        together[_ranges(releases, list(found))].append(name)
    parts = [f"{_folded(lacking)}: {releases}" for releases, lacking in together.items()]
    return cells | {"missing": "<br>".join(filter(None, [cells["missing"], *parts]))}


def _section(engine: dict, checked: dict, others: list[str]) -> Iterator[str]:
    states = {each: checked["releases"][f"{engine['distribution']} {each}"] for each in engine.get("releases", ())}
    found = {release: set(each.get("found", ())) for release, each in states.items()}
    tried = {name for each in states.values() for names in each.values() for name in names}
    yield f"## {engine['title']}\n"
    if found:
        yield f"Checked: {', '.join(found)}.\n"
    yield f"| What | Hooks | {' | '.join(_COLUMNS.values())} |"
    yield "| --- " * (2 + len(_COLUMNS)) + "|"
    for row in [*engine["rows"], *([{"what": "Other hooks", "hooks": others}] if others else [])]:
        names = expand(row["hooks"])
        if found:
            cells = _checked_cells(row, [name for name in names if name in tried], found)
        else:
            cells = {column: row.get(column, "") for column in _COLUMNS}
        what = row["what"] + (f". **Never run on {row['device']}**" if "device" in row else "")
        yield f"| {what} | {_folded(names)} | {' | '.join(cells.values())} |"
    yield f"\n{engine['notes']}"
    names = [*others, *(name for row in engine["rows"] for name in expand(row["hooks"]))]
    if found and (unchecked := [name for name in names if name not in tried]):
        yield f"Applied to live objects, and so not checked in source: {_folded(unchecked)}.\n"


def render(hook_names: set[str]) -> str:
    """A hook that engines.toml does not name yet goes under the engine with the longest fitting prefix."""
    checked, engines = json.loads(CHECKED.read_text()), RECORDED["engines"]
    named = {name for engine in engines for row in engine["rows"] for name in expand(row["hooks"])}
    if gone := named - hook_names:
        raise ValueError(f"engines.toml names hooks that do not exist: {', '.join(sorted(gone))}")
    others = defaultdict(list)
    for name in sorted(hook_names - named):
        if not (prefixes := [engine["prefix"] for engine in engines if name.startswith(engine["prefix"])]):
            raise ValueError(f"engines.toml has no engine for the hook {name}")
        others[max(prefixes, key=len)].append(name)
    sections = (line for engine in engines for line in _section(engine, checked, others[engine["prefix"]]))
    return "\n".join([RECORDED["introduction"], *sections, RECORDED["ending"]])
