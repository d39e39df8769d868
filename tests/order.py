"""The order in which the workers take the test files. There are three workers for two cores, since many tests wait."""

from pathlib import Path

# These compare times with a known pace, and mostly wait. They come first, so that they run beside each other and not
# beside two files that keep both cores busy.
TIMED = (
    "e2e/engines/test_vllm_request_time.py",
    "e2e/engines/test_vllm_step_time.py",
    "e2e/engines/test_vllm_client_time.py",
    "e2e/engines/test_vllm_slowdowns.py",
    "e2e/engines/test_vllm_busy_server.py",
    "e2e/engines/test_vllm_history.py",
    "e2e/engines/test_vllm_imbalance.py",
    "e2e/engines/test_sglang_server.py",
    "e2e/engines/test_vllm_blocking.py",
    "e2e/engines/test_transformers_waste.py",
    "e2e/faults/test_stalls.py",
    "e2e/faults/test_freezing.py",
)
# These mostly wait too, and fill the other workers while the last of those end.
WAITING = (
    "e2e/faults/test_collector_faults.py",
    "e2e/stack/test_live_stack.py",
)
# One of these, begun late, would run on alone at the end.
LONG = (
    "engines/test_environments.py",
    "engines/test_sanitizers.py",
)
FIRST = (*TIMED, *WAITING, *LONG)
for name in FIRST:
    assert (Path(__file__).parent / name).exists(), f"{name} has been moved or removed"


def place(item):
    """The files with no engine are short, so they come last and even out the workers."""
    file = item.nodeid.partition("::")[0].removeprefix("tests/")
    return FIRST.index(file) if file in FIRST else len(FIRST) + (item.get_closest_marker("engine") is None)
