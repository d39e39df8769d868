"""Renders the support page and the list of hooks, from what was run (engines.toml) and checked (checked.json)."""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]
CHECKED = HERE / "checked.json"
RECORDED = tomllib.loads((HERE / "engines.toml").read_text())
_HOW = {"run": "Run", "stand_in": "Stand-in", "source": "Source only"}


class Feature(NamedTuple):
    """One row of engines.toml, with what the source check found of its hooks."""

    row: dict
    absent_from: str  # the releases that lack all of it
    absent_hooks: dict[str, list[str]]  # for other releases, the hooks that they lack
    unchecked: list[str]  # the hooks whose targets the source does not show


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


def _feature(row: dict, found: dict[str, set[str]], tried: set[str]) -> Feature:
    names, releases = expand(row["hooks"]), list(found)
    checkable = [name for name in names if name in tried]
    wholly, partly = [], defaultdict(list)
    first = releases.index(row["readable_from"]) if "readable_from" in row else 0
    for at, (release, there) in enumerate(found.items()):
        absent = [name for name in checkable if name not in there]
        if at < first or (checkable and absent == checkable):
            if release in (*row.get("run", ()), *row.get("stand_in", ())):
                raise ValueError(f"engines.toml says that {release} ran {row['what']!r}, but it has none of the hooks")
            wholly.append(release)
        else:
            for name in absent:
                partly[name].append(release)
    together = defaultdict(list)
    for name, lacking in partly.items():
        together[_ranges(lacking, releases)].append(name)
    return Feature(row, _ranges(wholly, releases), together, [name for name in names if found and name not in tried])


def _features(engine: dict, checked: dict, others: list[str]) -> list[Feature]:
    states = {each: checked["releases"][f"{engine['distribution']} {each}"] for each in engine.get("releases", ())}
    found = {release: set(each.get("found", ())) for release, each in states.items()}
    tried = {name for each in states.values() for names in each.values() for name in names}
    rows = [*engine["rows"], *([{"what": "Other features", "hooks": others}] if others else [])]
    return [_feature(row, found, tried) for row in rows]


def _evidence(row: dict) -> str:
    given = {words: row[how] for how, words in _HOW.items() if how in row}
    said = (f"{words}: {each if isinstance(each, str) else ', '.join(each)}" for words, each in given.items())
    return "<br>".join(said) or _HOW["source"]


def _in_words(hooks: list[str]) -> str:
    return "; ".join(dict.fromkeys(RECORDED["purposes"].get(name, "a part of it") for name in hooks))


def _lacking(feature: Feature, as_hooks: bool) -> str:
    by_hook = {**feature.absent_hooks, **feature.row.get("missing", {})}
    lines = [f"{feature.absent_from}: all of it"] if feature.absent_from else []
    lines += [f"{releases}: {(_folded if as_hooks else _in_words)(hooks)}" for releases, hooks in by_hook.items()]
    return "<br>".join(lines)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A column that is empty in every row is left out."""
    columns = [(heading, "---", *cells) for heading, *cells in zip(headings, *rows, strict=True) if any(cells)]
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))


def _support_section(engine: dict, features: list[Feature]) -> Iterator[str]:
    yield f"## {engine['title']}\n"
    if releases := engine.get("releases"):
        yield f"We checked the source of {', '.join(releases)}.\n"
    rows = [(it.row["what"] + "†" * ("device" in it.row), _evidence(it.row), _lacking(it, False)) for it in features]
    yield _table(("Feature", "How we tested it", "What some releases lack"), rows)
    if engine["notes"]:
        yield engine["notes"]


def _hooks_section(engine: dict, features: list[Feature]) -> Iterator[str]:
    yield f"## {engine['title']}\n"
    rows = [(it.row["what"], _folded(expand(it.row["hooks"])), _lacking(it, True)) for it in features]
    yield _table(("Feature", "Hooks", "What some releases lack"), rows)
    if unchecked := [name for each in features for name in each.unchecked]:
        yield f"The source check cannot find the targets of {_folded(unchecked)}.\n"


def render(hook_names: set[str]) -> dict[str, str]:
    """The text of each page, by its path in the checkout.

    A hook that engines.toml does not name yet goes under the engine with the longest fitting prefix.
    """
    checked, engines = json.loads(CHECKED.read_text()), RECORDED["engines"]
    named = {name for engine in engines for row in engine["rows"] for name in expand(row["hooks"])}
    if gone := (named | RECORDED["purposes"].keys()) - hook_names:
        raise ValueError(f"engines.toml names hooks that do not exist: {', '.join(sorted(gone))}")
    others = defaultdict(list)
    for name in sorted(hook_names - named):
        if not (prefixes := [engine["prefix"] for engine in engines if name.startswith(engine["prefix"])]):
            raise ValueError(f"engines.toml has no engine for the hook {name}")
        others[max(prefixes, key=len)].append(name)
    support, hooks = [RECORDED["introduction"]], [RECORDED["hooks_introduction"]]
    for engine in engines:
        features = _features(engine, checked, others[engine["prefix"]])
        support += _support_section(engine, features)
        hooks += _hooks_section(engine, features)
    return {"docs/support.md": "\n".join([*support, RECORDED["ending"]]), "docs/internals/hooks.md": "\n".join(hooks)}
