"""An operator on the host of a real `vllm serve`, whose collector is down and whose sampler is off.

The first launch serves, is overloaded, and is killed with its reporter. The second has more slots, and fills the cap.
"""

import json
import os
import random
import re
import signal
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.launching import FORKED, wait_until
from support.on_the_host import NOT_SAMPLED, Shell, findings, ids, now, unpacked
from support.vllm_server import Server

pytestmark = pytest.mark.engine
SECRET = "w777 w778 SECRETMARKER "
CAP = 1 << 20
OLD_SLOTS, NEW_SLOTS = 2, 64


def server(folder, name, slots):
    (own := folder / name).mkdir()
    variables = FORKED | NOT_SAMPLED | {"OTEL_LLM_INFERENCE_BLACKBOX_DIR": folder / "blackbox"}
    variables["OTEL_LLM_INFERENCE_HISTORY_MEGABYTES"] = CAP >> 20
    flags = "--max-num-seqs", slots, "--served-model-name", "rig"
    return Server(own, {"step_ms": 10}, *flags, variables=variables, fault="down")


def ask(run, tokens=20, prompts=1):
    body = {"prompt": [SECRET * 10] * prompts, "max_tokens": tokens, "ignore_eos": True}
    with run.post(uuid.uuid4().hex, body) as answer:
        return json.load(answer)


def arriving(run, pool, count, rate):
    """Clients that do not wait for each other."""
    chance, asked = random.Random(0), []
    for _ in range(count):
        asked.append(pool.submit(ask, run, chance.randint(15, 25)))
        time.sleep(1 / rate)
    return asked


def counted_by_vllm(run):
    text = urllib.request.urlopen(f"{run.url}/metrics").read().decode()
    names = "request_success", "prompt_tokens", "generation_tokens"
    return [sum(map(float, re.findall(rf"^vllm:{name}_total{{.*}} (\S+)$", text, re.MULTILINE))) for name in names]


def mark(shell):
    """A time between two writes, so that it is certain on which side a request is."""
    shell.catch_up()
    time.sleep(0.2)
    return now()


def first_launch(run, shell, seen):
    seen.first = ask(run)
    seen.explained = shell("explain", seen.first["id"])
    seen.began = mark(shell)
    with ThreadPoolExecutor(300) as pool:
        seen.old = [each.result() for each in arriving(run, pool, 60, 20)]
        seen.live = shell("report", "--json", "--last", "1h", "--fail-on", "incomplete-data")
        seen.by_vllm, seen.ended = counted_by_vllm(run), now()
        seen.piped = shell("save", "--since", seen.began, "--out", "-").stdout
        # Two slots serve at most ten of these a second, so the queue is still long when the report is read.
        asked = arriving(run, pool, 300, 50)
        seen.last_kept = asked[60].result()
        seen.overloaded = shell("report", "--json", "--since", seen.ended)
        reporter = run.reporter()
        os.kill(reporter, signal.SIGSTOP)  # so that it does not see the engine die
        os.killpg(run.process.pid, signal.SIGKILL)
        os.kill(reporter, signal.SIGKILL)
    seen.killed = shell.json("report")


def second_launch(run, shell, seen):
    ask(run)
    seen.restarted = mark(shell)
    with ThreadPoolExecutor(60) as pool:
        seen.new = [each.result() for each in arriving(run, pool, 60, 20)]
    seen.newest = shell("report", "--json", "--last", "1h")
    [seen.old_name] = re.findall(r"(\S+) \(rig, pid \d+, last seen", seen.newest.said)
    seen.chosen = shell.json("report", "--launch", seen.old_name, "--since", seen.began, "--until", seen.ended)
    seen.both = shell.json("report", "--launch", "all")
    seen.tuned = shell.json("tune", "--launch", seen.old_name, "--last", "1h", "--until", seen.ended)
    seen.compared = shell.json("compare", f"{seen.began}..{seen.ended}", f"{seen.restarted}..now")
    seen.explained_later = shell("explain", seen.last_kept["id"])
    seen.files = b"".join(unpacked(path) for path, *_ in shell.segments)
    seen.files_before, seen.flood = len(shell.segments), ask(run, 1, prompts=600)
    seen.rotated, seen.files_after = shell.json("report", "--since", seen.restarted), len(shell.segments)
    while (shell.history / f"{seen.old_name}-000001.sqlite").exists():
        ask(run, 1, prompts=600)
    last_began, seen.last = mark(shell), ask(run)
    run.stop()
    wait_until(lambda: b"ended" in shell("explain", seen.last["id"]).stderr, "the reporter's last write")
    seen.stopped = shell.json("report", "--since", last_began)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    seen = SimpleNamespace(folder=folder, shell=Shell(folder / "blackbox"))
    with server(folder, "old", OLD_SLOTS) as run:
        first_launch(run, seen.shell, seen)
    with server(folder, "new", NEW_SLOTS) as run:
        second_launch(run, seen.shell, seen)
    return seen


def ids_of(answers):
    return sorted(each["id"] for each in answers)


def test_a_response_is_explained_as_soon_as_the_client_has_it(seen):
    usage = seen.first["usage"]
    assert f"{usage['prompt_tokens']} prompt tokens, {usage['completion_tokens']} output" in seen.explained.said
    assert re.search(r"Read launch \S+ \(rig, pid \d+, running\)", seen.explained.said)


def test_a_window_of_the_running_engine_is_complete_and_counts_what_the_clients_and_vllm_do(seen):
    report, answers = json.loads(seen.live.stdout), [seen.first, *seen.old]
    assert ids(report, "response_id") == ids_of(answers)
    by_clients = [
        len(answers),
        *(sum(it["usage"][f"{kind}_tokens"] for it in answers) for kind in ("prompt", "completion")),
    ]
    rates = report["throughput"]
    tokens = [rates[f"{kind}_tokens_per_second"] * rates["seconds"] for kind in ("input", "output")]
    assert [report["totals"]["requests"], *map(round, tokens)] == by_clients == seen.by_vllm
    assert report["warnings"] == []


def test_a_queue_that_is_still_growing_is_not_healthy(seen):
    report = json.loads(seen.overloaded.stdout)
    assert not report["healthy"]
    assert findings(report).keys() & {"overload", "queueing"}
    assert "incomplete-data" not in findings(report)
    assert re.search(rf"{OLD_SLOTS} running, \d+ waiting", seen.overloaded.said)


def test_a_kill_of_everything_keeps_what_was_written_and_the_report_says_that_the_end_is_missing(seen):
    assert {*ids(json.loads(seen.overloaded.stdout))} <= {*ids(seen.killed)}
    assert "the launch has no end" in findings(seen.killed)["incomplete-data"]["summary"]
    assert f"Read launch {seen.old_name}" in seen.explained_later.said


def test_the_newest_launch_is_read_and_another_can_be_chosen(seen):
    newest = json.loads(seen.newest.stdout)
    assert {*ids_of(seen.new)} < {*ids(newest, "response_id")}
    assert newest["totals"]["requests"] == len(seen.new) + 1
    assert "Choose with --launch" in seen.newest.said
    assert ids(seen.both) == sorted(ids(newest) + ids(seen.killed))


def test_a_window_from_before_the_kill_is_complete_and_is_the_one_that_was_piped_out(seen):
    (saved := seen.folder / "piped.sqlite").write_bytes(seen.piped)
    for report in seen.chosen, seen.shell.json("report", saved):
        assert ids(report, "response_id") == ids_of(seen.old)
        assert "incomplete-data" not in findings(report)
        assert report["latency"] == seen.chosen["latency"]


def test_tune_replays_a_window_with_the_settings_of_its_launch(seen):
    if seen.tuned["no_prediction"]:  # a busy host can set the pace, and then a replay rightly does not match
        assert "A replay of the unchanged run" in seen.tuned["no_prediction"]
    else:
        assert seen.tuned["recorded"]["latency"]["duration"]["count"] == 1 + len(seen.old)
        assert seen.tuned["settings"]["max_num_seqs"] > OLD_SLOTS


def test_compare_sees_what_the_restart_changed(seen):
    assert seen.compared["settings"] == {"max_num_seqs": {"a": str(OLD_SLOTS), "b": str(NEW_SLOTS)}}
    queued = seen.compared["parts"]["queue.batch_slots"]
    assert queued["a"] > queued["b"] == 0
    assert seen.compared["figures"]["duration.p50"]["a"] == seen.chosen["latency"]["duration"]["p50"]


def test_a_window_goes_across_a_rotation(seen):
    assert seen.files_after > seen.files_before
    assert ids(seen.rotated, "response_id") == ids_of(seen.new + [seen.flood] * len(seen.flood["choices"]))
    assert (seen.rotated["totals"]["requests"], seen.rotated["warnings"]) == (len(seen.rotated["requests"]), [])
    assert "incomplete-data" not in findings(seen.rotated)


def test_the_cap_removes_the_oldest_requests_and_a_launch_that_was_stopped_has_its_end(seen):
    assert sum(path.stat().st_size for path, *_ in seen.shell.segments) <= CAP
    assert "There is no request" in seen.shell("explain", seen.first["id"], code=2).said
    assert (ids(seen.stopped, "response_id"), "incomplete-data" in findings(seen.stopped)) == ([seen.last["id"]], False)


def test_no_prompt_is_in_the_files(seen):
    assert seen.first["id"].encode() in seen.files
    assert not re.search(rb"SECRETMARKER|w777|777, 778", seen.files)
