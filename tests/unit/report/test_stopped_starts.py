"""Start-ups that a signal stopped, or that the program tried again, against those that failed for good."""

import pytest

from unit.report.reporting import data, findings_by_name, missing, report, said, span, write


def ended(start, end, error=None, message=""):
    made = span("startup", start, end, {"error.type": error} if error else {})
    return made | ({"status": {"code": 2, "message": message}} if error else {})


def terminated(start, end):
    return ended(start, end, "KeyboardInterrupt", "terminated")


@pytest.mark.parametrize(
    ("starts", "severity", "words"),
    [
        ([ended(0, 90, "KeyboardInterrupt")], "note", ["Ctrl-C"]),
        ([terminated(0, 9)], "note", ["SIGTERM"]),
        ([terminated(0, 60)], "warning", ["SIGTERM", "probe"]),
        ([terminated(0, 9), terminated(10, 19)], "warning", ["SIGTERM", "2 start-ups"]),
        ([ended(0, 9, "MemoryError"), terminated(10, 19)], "error", ["MemoryError"]),
        ([ended(0, 9, "MemoryError"), ended(10, 19)], "note", ["MemoryError", "went on"]),
        ([ended(0, 9, "MemoryError"), ended(1, 19)], "error", ["MemoryError"]),
        ([ended(0, 9), ended(10, 19, "MemoryError")], "error", ["MemoryError", "never became ready"]),
    ],
)
def test_it_is_a_problem_only_if_nobody_chose_or_mended_it(tmp_path, starts, severity, words):
    found = findings_by_name(data(write(tmp_path, *starts)))["failed-startup"]
    assert (found["severity"], missing(said(found), *words)) == (severity, [])


def test_a_stopped_start_is_not_called_healthy(tmp_path):
    assert "stopped before it was ready" in report(write(tmp_path, terminated(0, 9))).stdout.splitlines()[0]
