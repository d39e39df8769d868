"""A recording is whole, or says what it lacks."""

import json
import os
import signal
import subprocess
import sys

import pytest

from e2e.recording.running import finish, run, spans, start
from support.launching import PROGRAMS, wait_until
from unit.report.reporting import data, missing, report, said, section

pytestmark = pytest.mark.engine
MANY = "for first in range(0, {}, 100): serve([str(first + at) for at in range(100)])"
KILLED_WITH_A_QUEUE = """
import os
for number in range(8000): engine.add_request(str(number), prompt_tokens=5)
serve(in_step=at(3, lambda: os.kill(os.getpid(), 9)))
"""
UNDER_A_CALLER = """
from opentelemetry import trace
caller = trace.SpanContext(7, 9, True, trace.TraceFlags({}))
with trace.use_span(trace.NonRecordingSpan(caller)):
    {}
"""


def toy(code):
    return ["--out", "out", "--", sys.executable, str(PROGRAMS / "toy_engine.py"), code]


def findings(*paths):
    return {each["name"]: each for each in data(*paths)["findings"]}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert "Healthy" in run(folder, *toy(MANY.format(300))).stderr
    return {file.name: file.read_text().splitlines(keepends=True) for file in (folder / "out").glob("*.jsonl")}


def test_a_long_queue_and_its_crash_are_waited_for(tmp_path):
    result = run(tmp_path, *toy(KILLED_WITH_A_QUEUE))
    found = data(tmp_path / "out")
    assert (result.returncode, len(found["requests"])) == (137, 8003)
    assert [each["name"] for each in found["findings"] if each["severity"] != "note"] == ["crash", "failed-request"]
    assert report("--json", "--fail-on", "any", tmp_path / "out").exit_code == 1


def test_the_wait_is_shown_and_an_interrupt_ends_it_with_a_mark(tmp_path):
    with start(tmp_path, *toy(MANY.format(20_000))) as process:
        assert any("waiting for the reporter" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        result = finish(process)
    assert (result.returncode, "interrupted" in section(result.stderr, "Cut short")) == (0, True)
    assert "unfinished" in findings(tmp_path / "out")["incomplete-data"]["summary"]
    assert "collector" not in result.stderr


def test_a_run_that_is_still_going_or_was_killed_is_unfinished(tmp_path):
    with start(tmp_path, *toy("serve(); pause('end')"), env={"OTEL_METRIC_EXPORT_INTERVAL": "200"}) as process:
        wait_until(lambda: any(span["name"] == "llm_inference.request" for span in spans(tmp_path / "out")), "spans")
        process.kill()
        assert "unfinished" in findings(tmp_path / "out")["incomplete-data"]["summary"]
        (tmp_path / "end.go").touch()
        finish(process)


def test_an_engine_that_outlives_the_command_is_not_waited_for(tmp_path):
    code = "import os\nif os.fork():\n  while not Path('end.reached').exists(): time.sleep(0.02)\n"
    code += "else: serve(); pause('end')"
    with start(tmp_path, *toy(code)) as process:
        wait_until(lambda: process.poll() is not None, "the end of the run", 60)
        (tmp_path / "end.go").touch()
        assert "still running" in section(finish(process).stderr, "Cut short")
    assert len(data(tmp_path / "out")["requests"]) == 3
    assert "unfinished" in findings(tmp_path / "out")["incomplete-data"]["summary"]


def test_what_the_size_cap_removes_fails_the_gate_even_in_one_joined_file(tmp_path):
    run(tmp_path, "--max-megabytes", "2", *toy(MANY.format(3000)))
    joined = tmp_path / "joined.jsonl"
    joined.write_bytes(b"".join(file.read_bytes() for file in (tmp_path / "out").glob("*.jsonl")))
    assert joined.stat().st_size <= 2 << 20
    for path in tmp_path / "out", joined:
        assert report("--json", "--fail-on", "slow-step,incomplete-data", path).exit_code == 1
        assert not missing(said(findings(path)["incomplete-data"]), "--max-megabytes")


@pytest.mark.parametrize(
    ("name", "kept", "words"),
    [
        ("traces-000001.jsonl", slice(-1), "the files lack"),
        ("traces-000001.jsonl", slice(0), "the files lack"),
        ("metrics-000001.jsonl", slice(0), "no metrics"),
        ("run.jsonl", slice(1), "unfinished"),
    ],
)
def test_lines_that_go_missing_later_are_noticed(tmp_path, whole, name, kept, words):
    for each, lines in (whole | {name: whole[name][kept]}).items():
        (tmp_path / each).write_text("".join(lines))
    loss = findings(tmp_path)["incomplete-data"]
    assert words in loss["summary"]
    if name.startswith("traces"):
        assert loss["count"] == "".join(whole[name][kept.stop :]).count('"startTimeUnixNano"')


def test_a_collectors_files_need_only_the_reporters_mark(tmp_path, whole):
    (tmp_path / "all.json").write_text("".join(whole["traces-000001.jsonl"] + whole["metrics-000001.jsonl"]))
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


def on_a_disk(folder, options, code, **env):
    (folder / "disk").mkdir()

    namespace = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode and not os.environ.get("CI"):
        pytest.skip("this machine gives no mount namespaces")
    prefix = [*namespace, "sh", "-c", f'mount -t tmpfs -o {options} none disk && exec "$@"', "sh"]
    return run(folder, *toy(code), env={"OTEL_LLM_INFERENCE_JOURNAL_DIR": str(folder / "disk"), **env}, prefix=prefix)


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
    ("code", "variables", "expected"),
    [
        ("import os; serve(); os.kill(os.getpid(), 9)", {}, {"failed-command": "warning"}),
        ("import os; serve(); os.kill(os.getpid(), 15)", {}, {}),
        ("serve(); sys.exit(3)", {}, {"failed-command": "note"}),
        (CAUGHT, {}, {"failed-step": "warning"}),
        ("serve()", {"OTEL_ATTRIBUTE_COUNT_LIMIT": "4"}, {"incomplete-data": "warning"}),
    ],
    ids=["killed while idle", "asked to stop", "its own exit code", "a step raised", "attributes cut"],
)
def test_what_goes_wrong_with_no_crash_is_said(tmp_path, code, variables, expected):
    run(tmp_path, *toy(code), env=variables)
    assert {name: each["severity"] for name, each in findings(tmp_path / "out").items()} == expected
