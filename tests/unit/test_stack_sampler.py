"""Another thread's stack is read without harm to it."""

import gc
import json
import subprocess
import sys

from otel_llm_inference.launch import stack_sampler
from support.launching import PROGRAMS


def test_a_thread_may_return_from_its_frames_while_a_collection_runs():
    program = [sys.executable, PROGRAMS / "sampled_while_collecting.py"]
    seen = json.loads(subprocess.check_output(program, timeout=60))
    assert (seen["missed"], seen["gc_states"]) == (0, [True])
    assert {"descend", "overwrite"} <= set(seen["functions"])


def test_collection_stays_off_in_a_program_that_turned_it_off():
    gc.disable()
    try:
        list(stack_sampler.sample())
        assert not gc.isenabled()
    finally:
        gc.enable()
