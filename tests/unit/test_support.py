"""The support page, and the contract check behind it. Nothing here downloads."""

import json
import subprocess
import sys

import pytest

from support.launching import CHECKOUT

SCRIPT = CHECKOUT / "scripts/support"
ADVICE = "run: python scripts/support page"


@pytest.fixture(scope="module")
def today():
    code = "import contract as c, json, page; n = c.hook_names(); print(json.dumps([c.signatures(), page.render(n)]))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=SCRIPT))


def test_the_recorded_check_is_of_todays_hooks(today):
    assert json.loads((SCRIPT / "checked.json").read_text())["hooks"] == today[0], ADVICE


@pytest.mark.parametrize("page", ["docs/support.md", "docs/internals/hooks.md"])
def test_the_page_is_current(today, page):
    assert (CHECKOUT / page).read_text() == today[1][page], ADVICE


def test_the_support_page_speaks_of_features_and_not_of_hooks(today):
    page, hooks = today[1]["docs/support.md"], {each.split()[0] for each in today[0]}
    assert [name for name in hooks if f"`{name}`" in page] == []
    assert "a part of it" not in page, "say in the `purposes` of engines.toml what that hook is for"


@pytest.mark.parametrize(
    ("old", "new", "code", "said"),
    [
        ("", "", 0, "found"),
        ("def warmup_sampler", "def renamed", 1, "missing: gaudi.sampler, HPUModelRunner has no warmup_sampler"),
        ("decode_cfg", "renamed", 1, "_prepare_dummy_scenario has no parameter decode_cfg"),
    ],
)
def test_the_check_fails_on_a_required_hook_that_is_missing(tmp_path, old, new, code, said):
    from otel_llm_inference.engines.vllm_plugins.gaudi import HOOKS

    methods = [f"    def {hook.target.rpartition('.')[2]}(self, {', '.join(hook.needs)}): ..." for hook in HOOKS]
    (tmp_path / "vllm_gaudi/v1/worker").mkdir(parents=True)
    (tmp_path / "vllm_gaudi/__init__.py").write_text("raise SystemExit('the source must not be run')")
    runner = "\n".join(["class HPUModelRunner:", *methods]).replace(old, new)
    (tmp_path / "vllm_gaudi/v1/worker/hpu_model_runner.py").write_text(runner)
    done = subprocess.run([sys.executable, SCRIPT, "check", tmp_path], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    assert said in done.stdout
