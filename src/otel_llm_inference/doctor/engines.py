"""Which engines are installed, and whether our hooks fit them."""

import sys
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from otel_llm_inference.doctor import Check
from otel_llm_inference.doctor.hooks import EngineResult, check_engines
from otel_llm_inference.doctor.source import Source
from otel_llm_inference.engines import ADAPTERS, outside
from otel_llm_inference.settings import Settings

_PACKAGES = list(dict.fromkeys(package.partition(".")[0] for package in ADAPTERS))
_COUNTED = {"missing": "missing", "skipped": "optional and not in this release", "unknown": "not checkable in source"}


def checks(settings: Settings, every_hook: bool) -> Iterator[Check]:
    results = list(check_engines(_installed_source(), settings))
    for result in results:
        yield from _describe(result, every_hook)
    others = entry_points(group=outside.GROUP)
    for entry in others:
        yield Check("note", f"{entry.value} is another package's adapter for {entry.name}; it is not checked")
    if not others and not any(result.hooks for result in results):
        yield Check(
            "problem",
            f"No supported engine is installed for {sys.executable} (looked for {', '.join(_PACKAGES)}).",
            "Install otel-llm-inference in the engine's own environment, and run it from there.",
        )


def _installed_source() -> Source:
    # An editable install may be known only to an import finder. Asking for a top-level name imports nothing.
    specs = filter(None, map(find_spec, _PACKAGES))
    homes = [Path(folder).parent for spec in specs if spec.origin for folder in spec.submodule_search_locations or ()]
    return Source(list(dict.fromkeys([*(Path(each) for each in sys.path if Path(each).is_dir()), *homes])))


def _describe(result: EngineResult, every_hook: bool) -> Iterator[Check]:
    title = f"{result.distribution or result.package.partition('.')[0]} {result.version or '(version unknown)'}"
    title += f", {result.package}" if "." in result.package else ""
    if not result.hooks:
        yield Check("note", f"{title}: this release gets no hooks", "Upgrade it, if it is the engine that you run.")
        return
    counts: Counter[str] = Counter(each.state for each in result.hooks)
    rest = "".join(f", {counts[state]} {words}" for state, words in _COUNTED.items() if counts[state])
    text = f"{title}: {counts['found']} of {len(result.hooks)} hooks found{rest}"
    fix = "Upgrade otel-llm-inference, or use a release that it supports. Until then the other hooks still work."
    yield Check("problem", text, fix) if counts["missing"] else Check("ok", text)
    for hook, state, cause in result.hooks:
        if state == "found" and every_hook:
            yield Check("detail", f"{hook.name}: found at {hook.target}")
        elif state in ("missing", "unknown") or every_hook:
            yield Check("detail", f"{hook.name}: {state}, {cause} ({hook.target})")
