"""Which engine's hooks a vLLM installation gets."""

from types import SimpleNamespace

import pytest

from otel_llm_inference.engines import vllm
from otel_llm_inference.engines.vllm import v0 as v0

early_v1 = SimpleNamespace(HOOKS=v0.EARLY_V1_HOOKS)


@pytest.mark.parametrize(
    ("version", "has_v0", "use_v1", "tables"),
    [
        ("0.35.0", False, "", [vllm]),
        ("0.1.dev9+gabcdef", False, "0", [vllm]),
        ("0.6.3.post1", True, "", [v0, early_v1]),
        ("0.9.0.1+gaudi1220", True, "1", [v0, early_v1]),
        ("dev", True, "", [v0, early_v1]),
        ("0.10.1", True, "0", [v0]),
        ("0.10.1", True, "", [v0, vllm]),
    ],
)
def test_hooks_follow_the_engines_in_the_wheel(tmp_path, monkeypatch, version, has_v0, use_v1, tables):
    monkeypatch.setenv("VLLM_USE_V1", use_v1)
    if has_v0:
        (tmp_path / "core").mkdir()
        (tmp_path / "core/scheduler.py").touch()
    package = SimpleNamespace(__path__=[str(tmp_path)], __version__=version)
    assert vllm.hooks_for(package) == [hook for table in tables for hook in table.HOOKS]


early_v1 = SimpleNamespace(HOOKS=v0.EARLY_V1_HOOKS)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["openai/serving_engine"], "openai.serving_engine"),
        (["openai/engine/serving"], "openai.engine.serving"),
        (["openai/engine/serving", "serve/engine/serving"], "serve.engine.serving"),
    ],
)
def test_a_moved_target_is_hooked_once_at_its_newest_place(tmp_path, files, chosen):
    for name in files:
        (file := tmp_path / f"entrypoints/{name}.py").parent.mkdir(parents=True)
        file.touch()
    hooks = vllm.hooks_for(SimpleNamespace(__path__=[str(tmp_path)], __version__="0.20.0"))
    [target] = [hook.target for hook in hooks if hook.name == "vllm.response.base_id"]
    assert target.startswith(f"vllm.entrypoints.{chosen}:")
