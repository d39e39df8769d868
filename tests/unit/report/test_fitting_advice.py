"""One finding can have several causes, and its advice and severity follow the one that was recorded."""

import pytest

from unit.report.reporting import data, findings_by_name, point, span, write

VLLM = {"engine.name": "vllm"}


def finding(tmp_path, name, *items):
    return findings_by_name(data(write(tmp_path, *items)))[name]


@pytest.mark.parametrize(
    ("cause", "steps", "file", "is_log"),
    [
        ("server", 0, "logging/__init__.py", True),
        ("host", 1, "logging/__init__.py", True),
        ("host", 200, "logging/__init__.py", False),
        ("server", 0, "app.py", False),
    ],
)
def test_a_pause_in_a_write_to_the_log_is_blamed_on_its_reader(tmp_path, cause, steps, file, is_log):
    known = {"slowdown.cause": cause, "slowdown.steps": steps, "slowdown.lost_seconds": 10.0}
    found = finding(tmp_path, "slow-step", span("slowdown", 0, 10, known | {"code.file.path": file}))
    assert ("to the log" in found["summary"], "stdout" in found["advice"]) == (is_log, is_log)


@pytest.mark.parametrize(("held", "flag"), [(0.8, "--renderer-num-workers"), (0.05, "--api-server-count")])
def test_more_tokenizer_threads_are_advised_only_against_a_few_long_prompts(tmp_path, held, flag):
    blame = {"ids": [*"abcd"], "parts": ["tokenizer_wait"] * 4, "seconds": [held] * 4}
    known = {"request.id": "victim", "request.time.tokenizer_wait": 3.5, "request.time.decode": 0.5}
    known |= {f"request.delayed_by.{key}": it for key, it in blame.items()}
    advice = finding(tmp_path, "preprocessing", span("request", 0, 4, VLLM | known))["advice"]
    assert [each for each in ("--renderer-num-workers", "--api-server-count") if each in advice] == [flag]


@pytest.mark.parametrize(("changes", "severity"), [(1, "note"), (2, "warning")])
def test_a_prompt_that_changes_once_is_only_noted(tmp_path, changes, severity):
    missed = {"request.missed_tokens.diverged": 3000 // changes}
    requests = [span("request", 0, 1, missed | {"request.id": f"req-{n}"}) for n in range(changes)]
    misses = [point("kv_cache.misses", 3000, {"miss.cause": cause}) for cause in ("new", "diverged")]
    assert finding(tmp_path, "prefix-cache", *requests, *misses)["severity"] == severity
