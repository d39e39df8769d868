"""dill and cloudpickle, which come with vLLM, send a class that cannot be imported with its methods' code."""

import pickle

import cloudpickle
import dill
import pytest

from otel_llm_inference import native
from otel_llm_inference.engines.vllm.kv_cache import pool
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.hot import Hot

SOURCE = """
class Base:
    def touch(self, blocks):
        return len(blocks)

class Own(Base):
    def touch(self, blocks, more=1):
        return super().touch(blocks) + more

class Heir(Own):
    pass
"""
READERS = {"ordinary": lambda call: None, "hot": Hot(pool._reset), "hot in C": Hot(native.choose(pool.suspect))}


@pytest.mark.parametrize("pickler", [dill, cloudpickle])
@pytest.mark.parametrize("reader", READERS)
def test_the_pickle_has_the_programs_code_and_none_of_ours(pickler, reader):
    exec(SOURCE, program := {"__name__": "__main__"})
    own = program["Heir"]()
    try:
        patcher.apply_to_class_of(own, [Hook("toy", "touch", READERS[reader])])
        assert type(vars(program["Own"])["touch"]) is not type(program["Base"].touch)
        pickled = pickler.dumps(own.touch)
    finally:
        patcher.remove_all()
    assert b"otel_llm_inference" not in pickled
    assert b"wrapt" not in pickled
    assert pickle.loads(pickled)([7, 8]) == own.touch([7, 8])
