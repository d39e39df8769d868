"""A recording is whole, or says what it lacks."""

import json
import os
import signal
import subprocess
import sys

import pytest

from e2e.recording.running import THROUGH_THE_RECEIVER, finish, run, start
from support.launching import PROGRAMS, wait_until
from support.recordings import lines, spans
from unit.report.reporting import data, missing, report, said, section

pytestmark = pytest.mark.engine
MANY = "for first in range(0, {}, 100): serve([str(first + at) for at in range(100)])"
KILLED_WITH_A_QUEUE = """
import os
for number in range(8000): engine.add_request(str(number), prompt_tokens=5)
serve(in_step=at(3, lambda: os.kill(os.getpid(), 9)))
"""
OUTLIVED = """
import os
if os.fork():
    while not Path("end.reached").exists(): time.sleep(0.02)
else:
    {}
    pause("end")
    serve("xy")
"""
OWN_SPANS = """
from opentelemetry import trace
for _ in range(8):
    trace.get_tracer("app").start_span("own", attributes={"padding": "x" * 60_000}).end()
    trace.get_tracer_provider().force_flush()
"""
UNDER_A_CALLER = """
from opentelemetry import trace
caller = trace.SpanContext(7, 9, True, trace.TraceFlags({}))
with trace.use_span(trace.NonRecordingSpan(caller)):
    {}
"""


def toy(code, *before):
    return ["--out", "out", "--", *before, sys.executable, str(PROGRAMS / "toy_engine.py"), code]


def findings(*paths):
    return {each["name"]: each for each in data(*paths)["findings"]}


@pytest.fixture(scope="module", params=[[], THROUGH_THE_RECEIVER], ids=["stored", "received"])
def whole(request, tmp_path_factory):
    """The lines that `save --otlp` gives, of which `run`'s two marks are apart."""
    folder = tmp_path_factory.mktemp("whole")
    assert "Healthy" in run(folder, *toy(MANY.format(300), *request.param)).stderr
    marks = (folder / "out/run.jsonl").read_text().splitlines(keepends=True)
    metrics = [line for line in lines(folder / "out", "metrics") if line not in marks]
    return {"traces.jsonl": lines(folder / "out", "traces"), "metrics.jsonl": metrics, "run.jsonl": marks}


def test_a_long_queue_and_its_crash_are_waited_for(tmp_path):
    result = run(tmp_path, *toy(KILLED_WITH_A_QUEUE))
    found = data(tmp_path / "out")
    assert (result.returncode, len(found["requests"])) == (137, 8003)
    assert [each["name"] for each in found["findings"] if each["severity"] != "note"] == ["crash", "failed-request"]
    assert report("--json", "--fail-on", "any", tmp_path / "out").exit_code == 1


def test_the_wait_is_shown_and_an_interrupt_ends_it_with_a_mark(tmp_path):
    # The child keeps the launch open, however quick the reporter is.
    code = OUTLIVED.format(MANY.format(3000))
    with start(tmp_path, *toy(code)) as process:
        wait_until(lambda: any((tmp_path / "out").glob("*.sqlite")), "the first chunk")
        assert "waiting" in next(line for line in process.stderr if "for the reporter" in line or "exited" in line)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: process.poll() is not None, "the end of the run", 60)
        (tmp_path / "end.go").touch()
        result = finish(process)
    assert (result.returncode, "interrupted" in section(result.stderr, "Cut short")) == (0, True)
    assert "unfinished" in findings(tmp_path / "out")["incomplete-data"]["summary"]
    assert "collector" not in result.stderr


def test_a_run_that_is_still_going_or_was_killed_is_unfinished(tmp_path):
    with start(tmp_path, *toy("serve(); pause('end')")) as process:
        wait_until(lambda: '"output_tokens": 20' in report("--json", tmp_path / "out").stdout, "spans")
        process.kill()
        assert "unfinished" in findings(tmp_path / "out")["incomplete-data"]["summary"]
        (tmp_path / "end.go").touch()
        finish(process)


def test_an_engine_that_outlives_the_command_is_not_waited_for(tmp_path):
    with start(tmp_path, *toy(OUTLIVED.format("serve()"))) as process:
        wait_until(lambda: process.poll() is not None, "the end of the run", 60)
        (tmp_path / "end.go").touch()
        assert "still running" in section(finish(process).stderr, "Cut short")
    assert len(data(tmp_path / "out")["requests"]) == 3  # not those that it served after the run
    assert "unfinished" in findings(tmp_path / "out")["incomplete-data"]["summary"]


def test_what_the_size_cap_removes_fails_the_gate_even_in_one_joined_file(tmp_path):
    result = run(tmp_path, "--max-megabytes", "1", *toy(f"serve(['first']); {OWN_SPANS}\n{MANY.format(6000)}"))
    assert not missing(section(result.stderr, "Recording"), "left out", "--max-megabytes 1", "the whole run")
    files = [file for file in (tmp_path / "out").iterdir() if file.name != "report.html"]
    assert {file.suffix for file in files} == {".sqlite", ".jsonl"}  # they share the cap
    assert 2**19 < sum(file.stat().st_size for file in files) <= 2**20
    (joined := tmp_path / "joined.jsonl").write_text("".join(lines(tmp_path / "out")))
    for path in tmp_path / "out", joined:
        found = data(path)
        ids = [each["id"] for each in found["requests"]]
        assert (found["totals"]["requests"], found["totals"]["steps"], len(found["startups"])) == (6001, 1220, 1)
        assert (ids[0], ids[-1], len(ids) < 6001) == ("first", "5999", True)
        assert report("--json", "--fail-on", "slow-step,incomplete-data", path).exit_code == 1
        assert not missing(said(findings(path)["incomplete-data"]), "--max-megabytes")


@pytest.mark.parametrize(
    ("name", "kept", "words"),
    [
        ("traces.jsonl", slice(-1), "the files lack"),
        ("traces.jsonl", slice(0), "the files lack"),
        ("metrics.jsonl", slice(0), "no metrics"),
        ("run.jsonl", slice(1), "unfinished"),
    ],
)
def test_lines_that_go_missing_later_are_noticed(tmp_path, whole, name, kept, words):
    for each, left in (whole | {name: whole[name][kept]}).items():
        (tmp_path / each).write_text("".join(left))
    loss = findings(tmp_path)["incomplete-data"]
    assert words in loss["summary"]
    if name.startswith("traces"):
        assert loss["count"] == "".join(whole[name][kept.stop :]).count('"startTimeUnixNano"')


def test_a_collectors_files_need_only_the_reporters_mark(tmp_path, whole):
    (tmp_path / "all.json").write_text("".join(whole["traces.jsonl"] + whole["metrics.jsonl"]))
    assert data(tmp_path)["healthy"]


@pytest.mark.parametrize(("sampler", "rows"), [({}, 3), ({"OTEL_TRACES_SAMPLER": "parentbased_always_on"}, 0)])
def test_a_request_that_its_caller_does_not_sample_is_kept_unless_a_sampler_is_set(tmp_path, sampler, rows):
    run(tmp_path, *toy(UNDER_A_CALLER.format(0, "serve()")), env=sampler)
    found = data(tmp_path / "out")
    assert ([each["trace_id"] for each in found["requests"]], found["healthy"]) == ([f"{7:032x}"] * rows, True)


def test_requests_beyond_a_full_trace_get_their_own_with_a_link(tmp_path):
    run(tmp_path, *toy(UNDER_A_CALLER.format(1, MANY.format(1500))))
    recorded, theirs = spans(tmp_path / "out"), f"{7:032x}"
    assert sum(span["traceId"] == theirs for span in recorded) == 5000
    apart = [span for span in recorded if span["name"] == "llm_inference.request" and span["traceId"] != theirs]
    assert len({span["traceId"] for span in apart}) == 250
    assert {(span.get("parentSpanId"), json.dumps(span["links"][0]["spanId"])) for span in apart} == {
        (None, f'"{9:016x}"')
    }


def with_a_disk(folder, options):
    """The prefix for a command that has such a disk at `disk`."""
    (folder / "disk").mkdir()
    namespace = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode and not os.environ.get("CI"):
        pytest.skip("this machine gives no mount namespaces")
    return [*namespace, "sh", "-c", f'mount -t tmpfs -o {options} none disk && exec "$@"', "sh"]


def on_a_disk(folder, options, code, **env):
    prefix = with_a_disk(folder, options)
    return run(folder, *toy(code), env={"OTEL_LLM_INFERENCE_JOURNAL_DIR": str(folder / "disk"), **env}, prefix=prefix)


@pytest.mark.parametrize("size", ["16k", "400k"], ids=["from the start", "later"])
def test_a_full_disk_costs_only_the_recording_and_is_said(tmp_path, size):
    then_copy = ["sh", "-c", '"$@"; code=$?; cp -r disk kept; exit $code', "sh"]
    arguments = "--out", "disk/out", *toy(f"{MANY.format(3000)}\nprint('served'); sys.exit(5)")[2:]
    result = run(tmp_path, *arguments, prefix=[*with_a_disk(tmp_path, f"size={size}"), *then_copy])
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (5, "served\n", False)
    assert not missing(section(result.stderr, "Recording"), "could not be written", "No space left on device")
    if size == "16k":
        assert ("installed" in result.stderr, [*(tmp_path / "kept").iterdir()]) == (False, [])
    else:
        assert "could not be written" in findings(tmp_path / "kept/out")["incomplete-data"]["summary"]


@pytest.mark.parametrize("options", ["ro", "size=16k"])
def test_journals_that_move_to_the_temporary_folder_are_waited_for(tmp_path, options):
    result = on_a_disk(tmp_path, options, KILLED_WITH_A_QUEUE)
    assert "Journals go to the temporary folder" in result.stderr
    assert (len(data(tmp_path / "out")["requests"]), "incomplete-data" in findings(tmp_path / "out")) == (8003, False)
    assert not list(tmp_path.glob("otel-llm-inference-*"))


def test_with_no_room_anywhere_the_installation_is_not_blamed(tmp_path):
    result = on_a_disk(tmp_path, "size=16k", "serve()", TMPDIR=str(tmp_path / "disk"))
    advice = section(result.stderr, "No data")
    assert (result.returncode, "no room for its journal" in advice, "installed" in advice) == (0, True, False)


def test_a_child_that_finds_no_room_is_counted(tmp_path):
    code = "import os; serve(); os.system('head -c 9M /dev/zero > disk/filler 2>/dev/null')\n"
    code += "os.wait() if os.fork() else serve()"
    on_a_disk(tmp_path, "size=9m", code)
    assert "1 process that had no journal" in findings(tmp_path / "out")["incomplete-data"]["summary"]


def test_a_later_launch_does_not_hide_one_that_died_with_its_reporter(tmp_path):
    once = f"{sys.executable} {PROGRAMS / 'toy_engine.py'}"
    script = (
        f"{once} 'import os; serve(in_step=at(3, lambda: os.kill(os.getpid(), 9)))'; {once} 'serve(); time.sleep(1)'"
    )
    result = run(tmp_path, "--out", "out", "sh", "-c", script, env={"OTEL_LLM_INFERENCE_REPORTER": "thread"})
    assert "In an earlier launch" in result.stderr
    assert "unfinished" in findings(tmp_path / "out")["incomplete-data"]["summary"]


CAUGHT = (
    "try: serve(in_step=at(3, lambda: 1 / 0))\nexcept ZeroDivisionError: [*map(engine.finish_request, 'abc')]; serve()"
)


@pytest.mark.parametrize(
    ("code", "before", "expected"),
    [
        ("import os; serve(); os.kill(os.getpid(), 9)", [], {"failed-command": "warning"}),
        ("import os; serve(); os.kill(os.getpid(), 15)", [], {}),
        ("serve(); sys.exit(3)", [], {"failed-command": "note"}),
        (CAUGHT, [], {"failed-step": "warning"}),
        ("serve()", [*THROUGH_THE_RECEIVER, "OTEL_ATTRIBUTE_COUNT_LIMIT=4"], {"incomplete-data": "warning"}),
    ],
    ids=["killed while idle", "asked to stop", "its own exit code", "a step raised", "attributes cut"],
)
def test_what_goes_wrong_with_no_crash_is_said(tmp_path, code, before, expected):
    run(tmp_path, *toy(code, *before))
    assert {name: each["severity"] for name, each in findings(tmp_path / "out").items()} == expected
