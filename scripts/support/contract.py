"""Holds today's hooks against a release's source, with the resolver that `doctor` uses."""

import ast
import pkgutil
from importlib import import_module
from pathlib import Path

from otel_llm_inference import engines
from otel_llm_inference.doctor.hooks import EngineResult, check_engines
from otel_llm_inference.doctor.source import Source
from otel_llm_inference.engines import vllm
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.settings import Settings

# A name with several targets gets the first of these that any of them has.
_STATES = ("missing", "found", "unknown", "skipped")


def check(folder: Path) -> list[EngineResult]:
    """With every hook that a setting can turn on."""
    on_the_path = [folder, *folder.glob("*/*_packages")]  # CuTeDSL's wheel adds a folder of its own
    return list(check_engines(Source(on_the_path), Settings(dump_dir="unused")))


def names_by_state(results: list[EngineResult]) -> dict[str, list[str]]:
    states: dict[str, str] = {}
    for hook, state, _ in (each for result in results for each in result.hooks):
        states[hook.name] = min(state, states.get(hook.name, state), key=_STATES.index)
    return {state: names for state in _STATES if (names := sorted(n for n, s in states.items() if s == state))}


def _tabled() -> list[Hook]:
    modules = [import_module(each.name) for each in pkgutil.walk_packages(engines.__path__, f"{engines.__name__}.")]
    tables = [value for module in modules for value in vars(module).values() if isinstance(value, list)]
    hooks = [each for table in tables for each in table if isinstance(each, Hook)]
    return [*hooks, *vllm.later_hooks(hooks)]


def signatures() -> list[str]:
    """All that a check's outcome depends on, to tell when a recorded one is out of date."""
    lines = {f"{each.name} {each.target}({', '.join(each.needs)}){' optional' * each.optional}" for each in _tabled()}
    lines.update(f"{name} {target} earlier" for name, targets in vllm.EARLIER_TARGETS.items() for target in targets)
    return sorted(lines)


def hook_names() -> set[str]:
    """Some hooks are made only once there is an engine, so the adapters' source is read too."""
    names = {hook.name for hook in _tabled()}
    for file in Path(engines.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Call(func=ast.Name(id="Hook"), args=[ast.Constant(value=str(name)), *_]):
                    names.add(name)
    return names
