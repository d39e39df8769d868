"""The words in which a compile is explained."""

import os

import pytest

from otel_llm_inference.capture.buckets import Buckets
from otel_llm_inference.engines.torch.guards import without_values
from otel_llm_inference.engines.vllm.compile_cache import _why_absent
from otel_llm_inference.exporter import compile_story


def test_a_new_combination_of_warmed_sizes_is_not_called_a_new_size():
    decode = Buckets("decode", ("batch", "blocks"))
    decode.warmed = {(4, 128), (16, 256)}
    said = compile_story.summary(decode.explain((4, 256)))
    assert said == "blocks is 256, which was warmed, but not with the rest of this shape"


@pytest.mark.parametrize(
    ("guard", "said"),
    [
        ("tokens == (15, 7)   # f.py:3 in f", "tokens == ...  # f.py:3 in f"),
        ("list(dict.keys(seen)) == ['a  # b', \"it's\"]  # f.py:3", "list(dict.keys(seen)) == ...  # f.py:3"),
        ("pair == (None, 'text')", "pair == ..."),
        ("KeyError on seen[('a', (15, 7))]", "KeyError on seen[...]"),
        ("stop == frozenset({'end'})", "stop == ..."),
        ("KeyError on seen[(15, 7)]", "KeyError on seen[...]"),
        ("not ___dict_contains('a, b', seen)", "not ___dict_contains(..., seen)"),
        ("tensor 'kwargs['input_ids']' size mismatch at index 0. expected 2, actual 3", None),
        ("x.size()[0] == (y.size()[0] // 2)", None),
        ("x.size()[0] == (2*y.size()[0])", None),
        ("len(layers[3].cache) == 4", None),
    ],
)
def test_a_guard_loses_its_values_and_keeps_its_names_and_sizes(guard, said):
    assert without_values(guard) == (said or guard)


@pytest.mark.parametrize(
    ("left", "reason"), [("other/rank_0_0/model", "key_changed"), ("key/inductor_cache/fxgraph", "not_saved")]
)
def test_only_what_an_earlier_start_left_explains_a_missing_model(tmp_path, left, reason):
    (tmp_path / left).parent.mkdir(parents=True)
    (tmp_path / left).touch()
    assert _why_absent(tmp_path / "key") == "empty"
    os.utime(tmp_path / left, (0, 0))
    assert _why_absent(tmp_path / "key") == reason
