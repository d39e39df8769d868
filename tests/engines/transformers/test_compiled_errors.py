"""Dynamo folds a call's values into the constants of the bytecode that it writes. They are no part of the code."""

import pytest
import torch

from otel_llm_inference.patching import errors

PROMPT = "my secret prompt"


@torch.compiler.disable
def refuse(_batch, message):
    raise ValueError(message)


def raises(batch, ids, text):
    raise ValueError(f"bad tokens {ids} in {text}", batch + 1)


def passes_on(batch, ids, text):
    refuse(batch + 1, f"bad tokens {ids} in {text}")


def asserts(batch, ids, text):
    torch._assert(batch.sum() > 100, f"bad tokens {ids} in {text}")


@pytest.mark.parametrize("function", [raises, passes_on, asserts])
def test_a_compiled_functions_error_keeps_no_prompt_or_token_id(function):
    with pytest.raises((ValueError, AssertionError), match=PROMPT) as raised:
        torch.compile(function, backend="eager")(torch.ones(2), [4242, 77], PROMPT)
    words, _, place = errors.while_serving(raised.value)[2].partition("(raised at ")
    assert place
    assert "4242" not in words
    assert "secret" not in words
