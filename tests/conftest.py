import os
import signal
from pathlib import Path

import pytest

import order

pytest.register_assert_rewrite("support")
# A background job ignores SIGINT, and so would every program that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("TESTS_QUICK_START", str(Path(__file__).parent / "support/quick_start.py"))
# Or Inductor tries out each vector instruction set of the CPU, in a process that imports torch.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_collection_modifyitems(config, items):
    """Without workers, the files run in the order in which they were named."""
    if hasattr(config, "workerinput"):
        items.sort(key=order.place)
