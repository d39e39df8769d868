"""Request ids and model names stay text in a terminal and in a spreadsheet. The page has its own tests."""

import csv
import io

from unit.report.reporting import data, report, request, write

IDS = [
    "=1+1",
    "+1",
    "-1",
    "@SUM(A1)",
    " =1",
    "\t=1",
    "a;=1",
    'a",=1',
    "a\n=1",
    "[red]x[/red] :cat:",
    "\x1b[2J\u202e\ud800",
]


def recording(folder):
    return write(
        folder,
        *(request(id, at, 99, 99 - at, {"gen_ai.request.model": "=m\x1b[31m"}) for at, id in enumerate(IDS[::-1])),
    )


def test_terminal(tmp_path):
    text = report(recording(tmp_path)).stdout
    assert text.replace("\n", "").isprintable()
    for shown in "[red]x[/red] :cat:", r"\x1b[2J\u202e\ud800", r"=m\x1b[31m":
        assert shown in text


def test_csv(tmp_path):
    text = report("--csv", recording(tmp_path)).stdout
    rows = list(csv.DictReader(io.StringIO(text)))[::-1]
    assert [row["id"] for row in rows[:9]] == [
        "'=1+1",
        "'+1",
        "'-1",
        "'@SUM(A1)",
        "' =1",
        r"\t=1",
        "a;'=1",
        'a",=1',
        r"a\n=1",
    ]
    assert rows[0]["model"] == r"'=m\x1b[31m"
    assert len(text.splitlines()) == len(IDS) + 1


def test_json_keeps_them_exactly(tmp_path):
    assert [each["id"] for each in data(recording(tmp_path))["requests"]] == IDS[::-1]
