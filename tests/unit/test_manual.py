"""The manual's examples print what the manual shows, and the commands of the three jobs exist."""

import re
import shlex
import shutil

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from support.launching import CHECKOUT

pytestmark = pytest.mark.slow
PROGRAM, SAMPLES = "otel-llm-inference", "tests/samples"
JOBS = "paged.md", "objectives.md", "slow-start.md"
PAGES = {page.name: page.read_text() for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]}
EXAMPLES = [
    pytest.param(command, shown, id=f"{name}: {command}")
    for name, text in PAGES.items()
    for command, shown in re.findall(rf"(?ms)^```console\n\$ {PROGRAM} ([^\n]*)\n(.*?)^```", text)
    if name in JOBS or SAMPLES in command
]


def is_excerpt(shown: str, printed: str) -> bool:
    """Whether the lines are the same and in order, where a line of `...` stands for one or more that are left out."""
    lines = (r"(?:.*\n)+?" if line == "..." else rf"{re.escape(line)} *\n" for line in shown.splitlines())
    return re.fullmatch("".join(lines), printed) is not None


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the samples, because `report` writes its page into the recording."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(CHECKOUT / SAMPLES, folder / SAMPLES)
    return folder


@pytest.mark.parametrize(("command", "shown"), EXAMPLES)
def test_an_example_prints_what_is_shown(checkout, monkeypatch, command, shown):
    assert SAMPLES in command
    monkeypatch.chdir(checkout)
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    assert is_excerpt(shown, result.stdout), f"It now prints:\n{result.stdout}"


@pytest.mark.parametrize("shown", ["a\nb\n", "a\n...\nb\nc\n", "...\nc\n...\n", "c\n...\na\n", "a\nb 2\nc\n"])
def test_an_excerpt_that_differs_is_noticed(shown):
    assert is_excerpt("a\n...\nc\n", "a\nb\nc\n")
    assert not is_excerpt(shown, "a\nb\nc\n")


@pytest.mark.parametrize("name", JOBS)
def test_each_job_has_examples_and_all_of_them_run(name):
    examples = [each for each in EXAMPLES if each.id.startswith(f"{name}: ")]
    assert len(examples) == PAGES[name].count(f"$ {PROGRAM}") == PAGES[name].count("```console") > 0


@pytest.mark.parametrize("name", JOBS)
def test_the_commands_for_a_live_engine_have_real_options(name):
    """They need an engine or its history, so they are not run."""
    commands = re.findall(rf"(?m)(?:^|`){PROGRAM} ([^`#\n]+)", PAGES[name])
    assert commands
    for subcommand, *arguments in map(shlex.split, commands):
        command = main.commands[subcommand]
        own = arguments[: arguments.index("--")] if "--" in arguments else arguments
        known = {option for each in command.params for option in each.opts}
        assert {each for each in own if each.startswith("--")} <= known, subcommand


def test_the_readme_lists_the_jobs_first():
    index = (CHECKOUT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert tuple(re.findall(r"\(docs/([\w-]+\.md)", index)[: len(JOBS)]) == JOBS
