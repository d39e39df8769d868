"""The words in which a compile is explained."""

import os

import pytest

from otel_llm_inference.capture.worker.buckets import Buckets
from otel_llm_inference.engines.kernels.kernel import may_be_token
from otel_llm_inference.engines.torch.guards import cause_of_break, without_values
from otel_llm_inference.engines.vllm.workers.compile_cache import _why_absent
from otel_llm_inference.schema import compile_cause


def test_a_new_combination_of_warmed_sizes_is_not_called_a_new_size():
    decode = Buckets("decode", ("batch", "blocks"))
    decode.warmed = {(4, 128), (16, 256)}
    said = compile_cause.summary(decode.explain((4, 256)))
    assert said == "blocks is 256, which was warmed, but not with the rest of this shape"


@pytest.mark.parametrize(
    ("guard", "said"),
    [
        ("0/1: token == 71001      # return emb(71001)  # f.py:3 in f", "0/1: token == ...  # f.py:3 in f"),
        ("tokens == (15, 7)   # f.py:3 in f", "tokens == ...  # f.py:3 in f"),
        ("list(dict.keys(seen)) == ['a  # b', \"it's\"]  # f.py:3 in f", "list(dict.keys(seen)) == ...  # f.py:3 in f"),
        ("pair == (None, 'text')", "pair == ..."),
        ("stop == frozenset({'end'})", "stop == ..."),
        ("request == Request(prompt=text)", "request == ..."),
        ("prompt == 'cut short by a", "prompt == ..."),
        ("15 <= token <= 7.1e+04", "... <= token <= ..."),
        ("token != 71001", "token != ..."),
        ("token + x.size()[0] > 71001", "token + x.size()[0] > ..."),
        ("a == b  # duck sizing added this equality because these variables had the same size 71001", "a == ..."),
        ("a > 1  # f.py:3 in f; b == 71001  # f.py:4 in f", "a > ...  # f.py:3 in f"),
        ("KeyError on seen[('a', (15, 7))]", "KeyError on seen[...]"),
        ("KeyError on seen[71001]['word']", "KeyError on seen[...][...]"),
        ("len(layers[3].cache) == 4", "len(layers[...].cache) == 4"),
        ("not ___dict_contains('a, b', seen)", "not ___dict_contains(..., seen)"),
        ("set.__contains__(seen, 71001)", "set.__contains__(seen, ...)"),
        ("not hasattr(table, 'word')", "not hasattr(table, ...)"),
        (
            "___check_type_id(cache, 9412), type=<class 'a.Cache'>",
            "___check_type_id(cache, ...), type=<class 'a.Cache'>",
        ),
        (
            "tensor 'rows['word']' rank mismatch. expected 2, actual 3",
            "tensor 'rows[...]' rank mismatch. expected 2, actual 3",
        ),
        ("tensor 'kwargs['input_ids']' size mismatch at index 0. expected 2, actual 3", None),
        ("tensor 'args[0]' dtype mismatch. expected Float, actual Long", None),
        ("x.size()[0] == (y.size()[0] // 2)", None),
        ("x.size()[0] == (2*y.size()[0])", None),
        ("2 <= batch['mask'].size()[1] <= 8", None),
        ("self._modules['layers']._modules['3'].training == False", None),
        ("not hasattr(batch, 'mask')", None),
        ("cache is None", None),
        ("GLOBAL_STATE changed: grad_mode", None),
    ],
)
def test_a_guard_loses_its_values_and_keeps_its_names_and_sizes(guard, said):
    assert without_values(guard, {"kwargs['input_ids']", "args[0]", "'mask'"}) == (said or guard)


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ("Unsupported Tensor.item() call\n  Explanation: a prompt", "Unsupported Tensor.item() call"),
        (
            "call_function BuiltinVariable(print) [ConstantVariable(str: 'a prompt')] {}",
            "call_function BuiltinVariable",
        ),
        ("Can't guard on u0 > 71001 in 'a prompt'", "Can't guard on u0 > ... in ..."),
    ],
)
def test_a_graph_break_loses_its_values(message, said):
    assert cause_of_break(message) == said


def test_a_kernels_sizes_are_told_from_its_token_ids():
    names = "EOS_TOKEN_ID", "pad_id", "token", "BLOCK", "num_tokens", "BYTES_PER_TOKEN", "GRID"
    assert [name for name in names if may_be_token(name)] == ["EOS_TOKEN_ID", "pad_id", "token"]


@pytest.mark.parametrize(
    ("left", "reason"), [("other/rank_0_0/model", "key_changed"), ("key/inductor_cache/fxgraph", "not_saved")]
)
def test_only_what_an_earlier_start_left_explains_a_missing_model(tmp_path, left, reason):
    (tmp_path / left).parent.mkdir(parents=True)
    (tmp_path / left).touch()
    assert _why_absent(tmp_path / "key") == "empty"
    os.utime(tmp_path / left, (0, 0))
    assert _why_absent(tmp_path / "key") == reason
