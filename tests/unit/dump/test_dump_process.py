"""The way from an engine's thread to the file, through the real launcher and the writer's process."""

import signal
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_llm_inference import launch
from otel_llm_inference.dump.queue import Receiver, Sender
from otel_llm_inference.dump.reader import Gap
from otel_llm_inference.engines import transformers, vllm
from otel_llm_inference.settings import Settings
from support import dumps
from support.launching import run_script, wait_until

ENGINE = """
import os, signal, sys, time
from otel_llm_inference.capture import dump_channel, input_dump

dump_channel.QUEUE_BYTES = 1 << 16
dump = input_dump.InputDump("toy", "1", "model", 0, "scheduler", {}, [])
request = {"id": "a", "prompt": list(range(100)), "sampling": {}}
dump.write("request", **request)

def step(number):
    with dump:
        dump.restate_after_loss(lambda: [request])
        dump.write("step", step=number, role="target", requests=["a"], prefix_lengths=[number], input_lengths=[1])
"""


def run(folder, text, **options):
    return run_script(folder, ENGINE + text, variables={dumps.ON: folder / "dump"}, **options)


@pytest.mark.parametrize(
    ("ending", "code"), [("os.abort()", -signal.SIGABRT), ("os.killpg(0, signal.SIGKILL)", -signal.SIGKILL)]
)
def test_the_step_before_a_sudden_death_reaches_the_file(tmp_path, ending, code):
    run(tmp_path, f"for number in range(1, 51): step(number)\n{ending}", code=code, healthy=False)
    wait_until(lambda: any(b'"step":50' in file.read_bytes() for file in tmp_path.glob("dump/*")), "the last step", 30)
    assert [step["rows"][0]["token_ids"] for step in dumps.steps(tmp_path / "dump")] == [[at] for at in range(1, 51)]


def test_a_stuck_disk_fills_the_queue_and_the_engine_goes_on(tmp_path):
    # The writer waits for the folder's lock before it opens a file, as it would wait for a disk.
    before = 'import fcntl, os\nos.mkdir("dump")\nfcntl.flock(lock := os.open("dump", os.O_RDONLY), fcntl.LOCK_EX)\n'
    after = """
for number in range(1, 2000): step(number)
os.close(lock)
while not dump_channel.channel().has_caught_up: time.sleep(0.01)
step(2000)
"""
    done = run_script(tmp_path, before + ENGINE + after, variables={dumps.ON: tmp_path / "dump"}, healthy=False)
    numbers = [step["step"] for step in dumps.steps(tmp_path / "dump")]
    lost = 2000 - len(numbers)
    assert numbers == [*range(1, len(numbers)), 2000]
    assert dumps.events(tmp_path / "dump", Gap) == [(f"{lost} records were dropped (queue full)",)]
    assert done.telemetry.total("dropped", {"dropped.reason": "dump_queue_full"}) == lost > 1000
    assert sum("its queue is full" in line for line in done.log) == 1


def test_a_folder_that_cannot_be_written_is_told_and_counted(tmp_path):
    (tmp_path / "dump").write_text("a file is in the way")
    done = run(tmp_path, "step(1)", healthy=False)
    assert done.telemetry.total("dropped", {"dropped.reason": "dump_write_failed"}) == 2
    assert sum("is losing records" in line and "File exists" in line for line in done.log) == 1


def test_an_engine_that_is_not_covered_says_so(tmp_path):
    text = "import otel_llm_inference\notel_llm_inference.Engine('toy', model='model')"
    done = run_script(tmp_path, text, variables={dumps.ON: tmp_path / "dump"})
    assert sum("The input dump does not cover" in line for line in done.log) == 1


@pytest.mark.parametrize("adapter", [vllm, transformers])
def test_no_hook_is_applied_while_it_is_off(adapter, monkeypatch):
    package = SimpleNamespace(__path__=[], __version__="5.27")
    for folder in "", "/dumps":
        monkeypatch.setattr(launch, "settings", Settings(dump_dir=folder))
        assert any(".dump." in hook.name for hook in adapter.hooks_for(package)) == bool(folder)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.none() | st.binary(min_size=1, max_size=70), max_size=60))
def test_the_queue_delivers_all_that_it_accepts(actions):
    sender, accepted, taken = Sender(64), [], []
    receiver = Receiver(*sender.receiver_fds)
    for message in [*actions, None]:
        was_empty = sender.is_empty
        if message is None:
            taken += receiver.take(0)
        elif sender.put(message):
            accepted.append(message)
        else:
            assert len(message) + 8 > 64 or not was_empty
    sender.close()
    assert taken == accepted
