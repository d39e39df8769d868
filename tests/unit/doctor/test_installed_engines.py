"""The hooks against the engines that the other tests run, where they are known to apply."""

import ast
from pathlib import Path

import pytest

from otel_llm_inference import engines
from otel_llm_inference.doctor.hooks import check_engines
from otel_llm_inference.doctor.source import Source
from otel_llm_inference.settings import Settings
from support.launching import programs_of

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def results():
    sources = {name: Source(list(programs_of(name).parent.glob("lib/*/site-packages"))) for name in ("vllm", "vllm-v0")}
    return {
        (name, each.package): each
        for name, source in sources.items()
        for each in check_engines(source, Settings(dump_dir="on"))
    }


def test_no_false_alarm(results):
    assert results["vllm-v0", "vllm"].version.startswith("0.9.")
    for each in results.values():
        assert [hook for hook in each.hooks if hook.state in ("missing", "unknown")] == []


def test_every_hook_that_the_vllm_adapter_applies_is_checked(results):
    files = Path(engines.__file__).with_name("vllm").rglob("*.py")
    calls = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)]
    names = {getattr(call.args[0], "value", "") for call in calls if getattr(call.func, "id", "") == "Hook"}
    checked = {result.hook.name for each in results.values() for result in each.hooks}
    assert {name for name in names if name.startswith("vllm.")} - checked == set()
