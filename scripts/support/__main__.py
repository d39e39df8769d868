"""Checks every hook's target and parameters against engines' published source. Run it in the dev environment."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import contract
import page
import wheels

PUBLISHED = [engine for engine in page.RECORDED["engines"] if "distribution" in engine]


def regenerate() -> None:
    os.environ.pop("VLLM_USE_V1", None)
    releases = {}
    for engine in PUBLISHED:
        for version in engine["releases"]:
            results = contract.check(wheels.source_of(engine["distribution"], version))
            releases[f"{engine['distribution']} {version}"] = contract.names_by_state(results)
    hooks = ",\n".join(map(json.dumps, contract.signatures()))
    lines = ",\n".join(f"{json.dumps(release)}: {json.dumps(states)}" for release, states in releases.items())
    page.CHECKED.write_text(f'{{"hooks": [\n{hooks}\n], "releases": {{\n{lines}\n}}}}\n')
    for path, text in page.render(contract.hook_names()).items():
        (page.CHECKOUT / path).write_text(text)


def _folder(subject: str) -> Path:
    if Path(subject).is_dir() and "/" in subject:
        return Path(subject)
    distribution, version, _ = wheels.locate(subject)
    return wheels.source_of(distribution, version)


def _lately_found(distribution: str | None) -> Iterator[str]:
    releases = json.loads(page.CHECKED.read_text())["releases"]
    for engine in PUBLISHED:
        if engine["distribution"] == (distribution or "").replace("_", "-") and engine["prefix"] != "vllm.v0.":
            yield from releases[f"{engine['distribution']} {engine['releases'][-1]}"]["found"]


def check(subject: str) -> bool:
    results = [each for each in contract.check(_folder(subject)) if each.hooks]
    if not results:
        raise wheels.Unavailable(f"{subject} has no package that gets hooks")
    is_whole = True
    for result in results:
        states = contract.names_by_state([result])
        counts = ", ".join(f"{len(names)} {state}" for state, names in states.items())
        print(f"{result.package} {result.version or subject}: {counts}")
        # An optional hook that has moved is silent in the engine, so this is the only place where it shows.
        lost = set(_lately_found(result.distribution)) & set(states.get("skipped", ()))
        for hook, state, cause in result.hooks:
            if state in ("missing", "unknown"):
                print(f"  {state}: {hook.name}, {cause}")
            elif hook.name in lost:
                print(f"  optional, and in the support page's last release: {hook.name}, {cause}")
        is_whole &= "missing" not in states
    return is_whole


def main() -> int:
    parser = argparse.ArgumentParser("python scripts/support", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("page", help="check the releases in engines.toml, and write checked.json and the two pages")
    checking = commands.add_parser("check", help="exit 1 if a required hook is missing")
    checking.add_argument(
        "subjects",
        nargs="*",
        metavar="SUBJECT",
        help="vllm, vllm==0.30.0, or ./a/folder that holds a package (default: the newest release of each engine)",
    )
    arguments = parser.parse_args()
    try:
        if arguments.command == "page":
            regenerate()
            return 0
        subjects = arguments.subjects or dict.fromkeys(engine["distribution"] for engine in PUBLISHED)
        return 1 if [subject for subject in subjects if not check(subject)] else 0
    except (wheels.Unavailable, ValueError) as error:
        parser.exit(2, f"Error: {error}\n")


sys.exit(main())
