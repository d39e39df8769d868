"""Which releases of transformers get hooks."""

from types import SimpleNamespace

import pytest

from otel_llm_inference.engines import transformers


@pytest.mark.parametrize(
    ("version", "is_hooked"), [("4.53.2", False), ("5.9.0", False), ("5.19.0.dev0", True), ("6.0.0", True), ("", False)]
)
def test_only_supported_releases_are_hooked(version, is_hooked):
    assert transformers.hooks_for(SimpleNamespace(__version__=version)) == (transformers.HOOKS if is_hooked else [])
