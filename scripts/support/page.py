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
_HOW = {"run": "Run", "stand_in": "Stand-in", "source": "Source only"}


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


def _missing(row: dict, checkable: list[str], found: dict[str, set[str]]) -> Iterator[tuple[str, str]]:
    """Releases, and what they lack: the row's whole feature, or some of its hooks."""
    wholly, partly = [], defaultdict(list)
    first = list(found).index(row["readable_from"]) if "readable_from" in row else 0
    for at, (release, there) in enumerate(found.items()):
        absent = [name for name in checkable if name not in there]
        if at < first or (checkable and absent == checkable):
            if release in (*row.get("run", ()), *row.get("stand_in", ())):
                raise ValueError(f"engines.toml says that {release} ran {row['what']!r}, but it has none of the hooks")
            wholly.append(release)
        else:
            for name in absent:
                partly[name].append(release)
    if wholly:
        yield _ranges(wholly, list(found)), row["what"]
    together = defaultdict(list)
    for name, releases in partly.items():
        together[_ranges(releases, list(found))].append(name)
    yield from ((releases, _folded(lacking)) for releases, lacking in together.items())


def _evidence(row: dict) -> str:
    given = {words: row[how] for how, words in _HOW.items() if how in row}
    said = (f"{words}: {each if isinstance(each, str) else ', '.join(each)}" for words, each in given.items())
    return ". ".join(said) or _HOW["source"]


def _section(engine: dict, checked: dict, others: list[str]) -> Iterator[str]:
    """Features with the same evidence share a line, and so do those that the same releases lack."""
    states = {each: checked["releases"][f"{engine['distribution']} {each}"] for each in engine.get("releases", ())}
    found = {release: set(each.get("found", ())) for release, each in states.items()}
    tried = {name for each in states.values() for names in each.values() for name in names}
    features, missing, unchecked = defaultdict(list), defaultdict(list), []
    for row in [*engine["rows"], *([{"what": _folded(others), "hooks": others}] if others else [])]:
        features[_evidence(row)].append(row["what"] + "†" * ("device" in row))
        if found:
            names = expand(row["hooks"])
            unchecked += [name for name in names if name not in tried]
            for releases, what in _missing(row, [name for name in names if name in tried], found):
                missing[releases].append(what)
    yield f"## {engine['title']}\n"
    if found:
        yield f"Checked: {', '.join(found)}.\n"
    yield from (f"- **{evidence}.** {'. '.join(whats)}." for evidence, whats in features.items())
    yield from (f"- **Missing:** {row['missing']}." for row in engine["rows"] if "missing" in row)
    if unchecked:
        yield f"- **Not checkable in source:** {_folded(unchecked)}."
    if len(missing) > 1:
        yield "\n| Releases | Missing |\n| --- | --- |"
        for releases in sorted(missing, key=lambda each: [list(found).index(r) for r in re.split(", | to ", each)]):
            yield f"| {releases} | {'. '.join(missing[releases])} |"
        yield ""
    else:
        yield from (f"- **Missing in {releases}.** {'. '.join(whats)}." for releases, whats in missing.items())
    yield engine["notes"]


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
