"""A live journal is emptied or removed, or its disk fills up."""

import os
import shutil
import signal

import pytest

from e2e.faults.toy import Toy, blackbox, on_a_disk
from otel_llm_inference import native
from otel_llm_inference.journal import layout
from support.launching import wait_until

pytestmark = pytest.mark.engine
BOTH_WRITERS = pytest.mark.parametrize("variables", [{}, {native.OFF_VARIABLE: 1}], ids=["extension", "python"])
EMPTY = """
import os
def empty():
    for each in Path(os.environ['_OTEL_LLM_INFERENCE_LAUNCH']).glob('*.journal'): os.truncate(each, 0)
"""
OTHER_BUS_ERROR = """
import mmap
with open('theirs', 'w+b') as file:
    file.truncate(4096)
    memory = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
    memory[0] = 1
"""


def request_ids(run):
    return sorted(span["request.id"] for span in run.telemetry.spans("request"))


@pytest.mark.parametrize("reporter", ["process", "thread"])
@BOTH_WRITERS
def test_an_emptied_journal_costs_the_engine_nothing_and_is_renewed(tmp_path, variables, reporter):
    code = EMPTY + "serve(['before']); pause('read'); empty(); serve(['after'])"
    with Toy(tmp_path, code, variables | {"OTEL_LLM_INFERENCE_REPORTER": reporter}) as run:
        run.wait_for(lambda: request_ids(run), "the first request")
        run.release("read")
        run.finish()
    assert request_ids(run) == ["after", "before"]
    assert run.telemetry.total("tokens", {"token.type": "output"}) == 40
    assert sum("was emptied" in line for line in run.warnings) == 1
    run.wait_until_nothing_is_left()


def test_a_handler_that_is_installed_later_gets_every_bus_error_but_the_journals(tmp_path):
    code = f"""{EMPTY}
import ctypes, faulthandler
def handler():
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction({signal.SIGBUS:d}, None, action)
    return action.raw[:8]
serve(['before'])
faulthandler.enable()
theirs = handler()
for _ in range(300):
    if handler() == theirs: time.sleep(0.1)
empty(); serve(['after']); print('survived', flush=True)
{OTHER_BUS_ERROR}"""
    output = Toy(tmp_path, code).finish(-signal.SIGBUS, healthy=False).output
    assert output.count("Fatal Python error: Bus error") == 1
    assert output.index("survived") < output.index("Fatal Python error")


@pytest.mark.parametrize("cause", [OTHER_BUS_ERROR, "import signal; signal.raise_signal(signal.SIGBUS)"])
def test_a_bus_error_of_the_engines_own_still_ends_it(tmp_path, cause):
    run = Toy(tmp_path, f"serve(in_step=at(7, lambda: exec({cause!r})))").finish(-signal.SIGBUS)
    assert run.telemetry.span("crash")["step.number"] == 7


@BOTH_WRITERS
def test_a_disk_with_no_room_for_a_new_journal_raises_no_stall_and_no_crash(tmp_path, variables):
    code = f"""
import ctypes, os
serve(['first'])
[journal] = Path('disk').glob('*/*.journal')
fd = os.open(journal, os.O_RDONLY)  # it stays open, since closing it would drop the journal's lock
while not any(os.pread(fd, 8, {8 * layout.READ_SEQUENCE_WORD})): time.sleep(0.1)
def fill():
    time.sleep(0.5)
    # This call keeps the GIL, so the journal cannot be renewed between the two commands.
    ctypes.PyDLL(None).system(b': > %b; head -c 20M /dev/zero > disk/filler 2>/dev/null' % bytes(journal))
serve(in_step=at(7, fill)); time.sleep(5)
"""
    variables = variables | {"OTEL_LLM_INFERENCE_STALL_SECONDS": 3}
    run = on_a_disk(tmp_path, "size=10m", code, tmp_path, variables, healthy=False)
    assert run.result
    assert sum("a new one cannot be made yet" in line and "No space left" in line for line in run.warnings) == 1
    assert run.telemetry.total("stalls") == run.telemetry.total("crashes") == 0
    assert run.telemetry.total("dropped", {"dropped.reason": "process_lost"}) == 1


def test_a_crash_just_after_the_folder_is_removed_has_its_record(tmp_path):
    code = """
import os, shutil
def die():
    pause('read'); shutil.rmtree('journals'); os.kill(os.getpid(), 9)
serve(in_step=at(7, die))
"""
    with Toy(tmp_path, code) as run:
        run.wait_for(lambda: run.telemetry.exports and run.telemetry.samples("step.duration") == 6, "the first steps")
        run.release("read")
        [crash] = wait_until(lambda: run.telemetry.spans("crash"), "the crash", 60)
    assert "Step 7" in blackbox(crash["blackbox.path"]).stdout


@pytest.mark.parametrize("is_reporter_killed", [False, True])
@BOTH_WRITERS
def test_a_removed_folder_is_made_again_and_has_one_reporter(tmp_path, variables, is_reporter_killed):
    code = "serve(['before']); pause('read'); serve(['after']); pause('end'); serve(['last'])"
    with Toy(tmp_path, code, variables) as run:
        run.wait_for(lambda: request_ids(run) and run.telemetry.exports, "the first request")
        first = run.reporter()
        shutil.rmtree(run.journals)
        run.wait_for(lambda: any("was removed" in line for line in run.warnings), "the warning")
        assert run.reporter() == first
        if is_reporter_killed:
            os.kill(first, signal.SIGKILL)
            shutil.rmtree(run.journals, ignore_errors=True)
        run.release("read")
        run.wait_for(lambda: "after" in request_ids(run), "the second request")
        assert (run.reporter() != first) == is_reporter_killed
        run.release("end")
        run.finish(healthy=not is_reporter_killed)
    assert request_ids(run) == ["after", "before", "last"]
    run.wait_until_nothing_is_left()
