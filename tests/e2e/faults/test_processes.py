"""Every way of making a process, and of leaving one."""

import json
import os
import signal
import subprocess

import pytest

from e2e.faults.toy import Toy

pytestmark = pytest.mark.engine
CHILDREN = """
import multiprocessing, toy_engine
toy_engine.serve(['parent'])
context = multiprocessing.get_context({method!r})
children = [context.Process(target=toy_engine.serve, args=([f'child-{{at}}'],)) for at in range(2)]
[child.start() for child in children]
[child.join() for child in children]
assert [child.exitcode for child in children] == [0, 0]
toy_engine.serve(['parent-again'])
"""
FORKS_DURING_EXPORTS = """
import os
from opentelemetry import metrics
metrics.get_meter('app').create_counter('theirs').add(1)
for number in range(30):
    serve([f'parent-{number}'])
    if not (child := os.fork()):
        serve([f'child-{number}'])
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
HANDLERS = """
import re, signal
signal.signal(signal.SIGUSR1, lambda *_: print('handled'))
serve()
signal.raise_signal(signal.SIGUSR1)
masks = re.findall(r'Sig(?:Blk|Ign|Cgt):\\s*(\\w+)', Path('/proc/self/status').read_text())
def state(number):  # the kernel's masks show handlers that Python does not know of
    return [repr(signal.getsignal(number)).partition(' at ')[0], *(int(mask, 16) >> number - 1 & 1 for mask in masks)]
Path('signals.json').write_text(json.dumps({int(number): state(number) for number in signal.valid_signals()}))
"""


def check_whole(run, requests):
    assert len({span["request.id"] for span in run.telemetry.spans("request")}) == requests
    assert len(run.telemetry.spans("request")) == run.telemetry.samples("gen_ai.server.request.duration") == requests
    assert run.telemetry.total("tokens", {"token.type": "output"}) == 20 * requests
    assert not run.telemetry.spans("crash")
    run.wait_until_nothing_is_left()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children(tmp_path, method):
    check_whole(Toy(tmp_path, CHILDREN.format(method=method)).finish(), 4)


@pytest.mark.parametrize("reporter", ["process", "thread"])
def test_forking_during_exports(tmp_path, reporter):
    variables = {"OTEL_METRIC_EXPORT_INTERVAL": 5, "OTEL_LLM_INFERENCE_REPORTER": reporter}
    check_whole(Toy(tmp_path, FORKS_DURING_EXPORTS, variables).finish(), 60)


@pytest.mark.parametrize(("leaving", "code"), [("pass", 0), ("1 / 0", 1), ("sys.exit(7)", 7), ("os._exit(3)", 3)])
def test_leaving(tmp_path, leaving, code):
    check_whole(Toy(tmp_path, f"import os; serve(); {leaving}").finish(code), 3)


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM)]
)
def test_signals(tmp_path, send, number):
    with Toy(tmp_path, "serve(); pause('idle')") as run:
        run.reach("idle")
        send(run.process.pid, number)
        check_whole(run.finish(-number), 3)


def test_ctrl_c_in_a_step_is_no_crash(tmp_path):
    code = "import signal; serve(in_step=at(3, lambda: signal.default_int_handler(signal.SIGINT, None)))"
    run = Toy(tmp_path, code).finish(-signal.SIGINT)
    assert {span["error.type"] for span in run.telemetry.spans("request")} == {"unfinished"}
    run.wait_until_nothing_is_left()


def test_the_engines_signal_handlers_stay(tmp_path):
    def signals(name, launcher):
        (folder := tmp_path / name).mkdir()
        assert "handled" in Toy(folder, HANDLERS, launcher=launcher).finish().output
        return json.loads((folder / "signals.json").read_text())

    plain, ours = signals("plain", launcher=False), signals("ours", launcher=True)
    assert [int(number) for number in plain if ours[number] != plain[number]] == [
        signal.SIGBUS
    ]  # see test_journal_faults


def test_as_a_containers_first_process(tmp_path):
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode and not os.environ.get("CI"):
        pytest.skip("this machine gives no PID namespaces")
    check_whole(Toy(tmp_path, "import os; assert os.getpid() == 1; serve()", prefix=prefix).finish(), 3)
