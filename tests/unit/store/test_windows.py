"""The commands on windows of a history that the reporter's own writer made."""

import json
import os
import random
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from otel_llm_inference import settings
from otel_llm_inference.cli import main
from otel_llm_inference.report.load import lookup, stored, window
from otel_llm_inference.reporter.otel import stores
from otel_llm_inference.reporter.otel.metrics import Metrics
from otel_llm_inference.schema import attr, metric, span
from otel_llm_inference.store import folder as folders
from otel_llm_inference.store.folder import Limits
from unit.report.reporting import SAMPLES
from unit.store.keeping import LABELS, Keeper


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_LLM_INFERENCE_BLACKBOX_DIR", str(tmp_path / "box"))
    return tmp_path / "box/history"


def command(*words):
    return CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)


def report(*words):
    result = command("report", "--json", *words)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def ids(found):
    return sorted(each["id"] for each in found["requests"])


def names(found):
    return [each["name"] for each in found["findings"]]


def served(folder, chunks, limits=None, launch="one", size=None):
    """The ids in each chunk, and the time after it."""
    keeper, chance, found = Keeper(folder, launch, limits), random.Random(0), []
    for _ in range(chunks):
        batch = [chance.randbytes(20).hex() for _ in range(size or chance.randint(1, 5))]
        keeper.serve(*batch)
        found.append((batch, keeper.write()))
    keeper.end()
    return found


def test_any_window_has_just_its_own_requests_and_totals_whether_read_saved_or_exported(folder, tmp_path):
    chunks = served(folder, 12, Limits(512 << 10))
    assert len([*folder.iterdir()]) > 1
    for first, last in (0, 11), (3, 4), (2, 9):
        wanted = sorted(id for batch, _ in chunks[first + 1 : last + 1] for id in batch)
        times = "--since", chunks[first][1], "--until", chunks[last][1]
        saved, exported = tmp_path / f"{first}.any-name", tmp_path / f"{first}.jsonl"
        result = command("save", *times, "--out", saved)
        assert (result.exit_code, result.stdout) == (0, "")
        assert f"Saved {len(wanted)} request{'s' * (len(wanted) > 1)} (" in result.stderr
        assert f" UTC) to {saved} ({saved.stat().st_size / 1024:.1f} KiB)." in result.stderr
        assert command("save", "--otlp", "--out", exported, saved).exit_code == 0
        for found in report(*times), report(saved), report(exported), report(*times, folder):
            rates = found["throughput"]
            assert (ids(found), found["totals"]["requests"], names(found)) == (wanted, len(wanted), [])
            assert rates["output_tokens_per_second"] * rates["seconds"] == pytest.approx(10 * len(wanted))
        assert saved.stat().st_mode & 0o077 == 0


def test_save_overwrites_nothing_and_can_write_to_a_pipe(folder, tmp_path):
    served(folder, 2)
    (taken := tmp_path / "taken").write_text("mine")
    assert (command("save", "--out", taken).exit_code, taken.read_text()) == (2, "mine")
    taken.write_bytes(command("save", "--out", "-").stdout_bytes)
    assert ids(report(taken)) == ids(report())


def test_save_does_not_leave_out_how_a_run_ended(tmp_path):
    recording, out = SAMPLES / "recording-v2", tmp_path / "saved"
    assert (command("save", "--out", out, recording).exit_code, out.exists()) == (2, False)
    assert command("save", "--since", "2020-01-01", "--out", out, recording).exit_code == 0


def test_all_launches_stay_under_one_cap_and_the_oldest_requests_go(folder):
    cap = 1 << 20
    served(folder, 60, Limits(cap), "old", size=200)
    chunks = served(folder, 160, Limits(cap), "new", size=200)
    assert cap / 2 < sum(each.stat().st_size for each in folder.iterdir()) <= cap
    assert {launch for _, launch, _ in folders.segments_in(folder)} == {"new"}
    whole, everything = report(), [id for batch, _ in chunks for id in batch]
    assert ids(whole) == sorted(everything[-whole["totals"]["requests"] :])
    assert names(whole) == []
    assert names(report("--since", chunks[0][1])) == ["incomplete-data"]


def test_old_segments_go(folder):
    served(folder, 1, launch="old")
    for each in folder.iterdir():
        os.utime(each, (0, time.time() - 7200))
    served(folder, 1, Limits(1 << 30, 3600), "new")
    assert [launch for _, launch, _ in folders.segments_in(folder)] == ["new"]


def test_it_says_which_launch_was_read_and_how_to_choose(folder):
    (old, _), (new, _) = served(folder, 1, launch="old")[0], served(folder, 1, launch="new", size=7)[0]
    Keeper(folder, "idle").end()
    said = command("report").stderr
    assert ("Read launch new" in said, "--launch" in said, "old (" in said) == (True, True, True)
    assert (ids(report()), ids(report("--launch", "old"))) == (sorted(new), sorted(old))
    assert report("--launch", "all")["totals"]["requests"] == len(old + new)
    assert command("report", "--launch", "other").exit_code == 2


@pytest.mark.parametrize("end", ["stopped", "crashed", "killed"])
def test_a_window_in_which_an_earlier_launch_died_is_not_healthy(folder, end):
    keeper = Keeper(folder, "old")
    keeper.serve("a")
    keeper.metrics.add(metric.CRASHES, LABELS, int(end == "crashed"))
    keeper.write() if end == "killed" else keeper.end()
    for each in folder.iterdir():
        os.utime(each, (0, time.time() - 60))
    (_, restarted), _ = served(folder, 2, launch="new")
    found = report("--last", "10m")
    assert ["--launch old" in each["advice"] for each in found["findings"]] == [True] * (end != "stopped")
    for narrower in ("--since", restarted), ("--last", "10m", "--launch", "new"), ():
        assert report(*narrower)["healthy"]


def test_a_launch_that_was_killed_is_incomplete_only_at_its_end(folder):
    keeper = Keeper(folder)
    keeper.serve("a")
    between = keeper.write()
    keeper.serve("b")
    keeper.write()
    for each in folder.iterdir():
        os.utime(each, (0, time.time() - 60))
    assert (names(report()), names(report("--until", between))) == (["incomplete-data"], [])


def test_a_series_that_ends_or_begins_again_keeps_what_it_counted(folder):
    keeper = Keeper(folder)
    keeper.metrics.add(metric.PREEMPTIONS, LABELS, 100)
    since = keeper.write()
    for count in 5, 3, 200:
        keeper.metrics.add(metric.PREEMPTIONS, LABELS, count)
        keeper.write()
        keeper.metrics.drop({0})
        keeper.serve("r") if count != 5 else None
        keeper.write() if count != 5 else None
    keeper.end()
    assert report("--since", since)["totals"]["preemptions"] == 208


SLOWED = {attr.TIME_IN["slowdown"]: 2.0, attr.TIME_IN["decode"]: 1.0}


def test_a_slowdown_that_has_not_ended_is_not_healthy(folder):
    keeper = Keeper(folder)
    keeper.serve("a", "b", seconds=3, more=SLOWED)
    keeper.end()
    assert (report()["healthy"], names(report())) == (False, ["slow-step"])


def test_the_time_that_a_killed_engine_takes_to_go_is_not_a_slowdown_to_wait_for(folder):
    keeper = Keeper(folder)
    keeper.serve("a", "b", seconds=3, more=SLOWED | {attr.ERROR_TYPE: "unfinished"})
    keeper.span(span.CRASH, {attr.ERROR_TYPE: "killed"}, 0)
    keeper.end()
    assert names(report()) == ["crash", "failed-request"]
    assert "the step that the engine never finished" in " ".join(command("explain", "a").stdout.split())


def test_a_step_that_never_ends_is_reported_once_as_a_stall(folder):
    keeper = Keeper(folder)
    keeper.serve("a", "b", seconds=3, more=SLOWED)
    keeper.span(span.STALL, {}, 2)
    keeper.end()
    assert names(report()) == ["stall"]


@pytest.mark.parametrize(("sizes", "found"), [((5, 30, 90), ["queueing"]), ((90, 95, 85), []), ((0, 900, 800), [])])
def test_a_growing_queue_is_not_healthy_before_its_requests_have_ended(folder, sizes, found):
    keeper, waiting = Keeper(folder), (*LABELS, (attr.REQUEST_STATE, "waiting"))
    keeper.metrics.observe(lambda: [(metric.REQUEST_ACTIVE, waiting, size)])
    for size in sizes:
        keeper.serve(f"r{size}")
        until = keeper.write()
    keeper.end()
    assert names(report("--until", until)) == found


@pytest.mark.parametrize(
    ("sizes", "phase", "found"),
    [
        ((6, 7, 6), span.REQUEST_DECODE, ["queueing"]),
        ((6, 7, 6), span.REQUEST_QUEUE, []),
        ((60, 0, 60), span.REQUEST_DECODE, []),
        ((3, 4, 3), span.REQUEST_DECODE, []),
    ],
)
def test_requests_that_are_passed_over_are_not_healthy(folder, monkeypatch, sizes, phase, found):
    monkeypatch.setattr(stored, "_LATELY_NS", 1)
    keeper, waiting = Keeper(folder), (*LABELS, (attr.REQUEST_STATE, "waiting"))
    keeper.metrics.observe(lambda: [(metric.REQUEST_ACTIVE, waiting, size)])
    for at, size in enumerate(sizes):  # noqa: B007
        keeper.metrics.record(metric.LOOP_LAG, LABELS, 0.001)
        keeper.serve(*(f"r{at}-{each}" for each in range(5)), seconds=4, phase=phase)
        until = keeper.write()
    keeper.end()
    assert names(report("--until", until)) == found


def test_a_folder_that_was_opened_to_the_group_is_made_private_again(folder, tmp_path):
    folder.mkdir(parents=True)
    folder.chmod(0o2770)
    stores.history(settings.read(), tmp_path / "launch", {}, Metrics()).close(has_ended=True)
    assert (folder.stat().st_mode & 0o777, len([*folder.iterdir()])) == (0o700, 1)


def test_a_window_knows_its_engine_but_not_its_start_up(folder):
    keeper = Keeper(folder)
    keeper.span(span.STARTUP, {attr.ENGINE_VERSION: "9.9"}, seconds=100)
    since = keeper.write()
    keeper.serve("a")
    keeper.end()
    later = report("--since", since)
    assert (later["engines"][0]["version"], later["startups"], names(later)) == ("9.9", [], [])
    assert names(report()) == ["slow-startup"]


@pytest.mark.parametrize("most", [0, 3000])
def test_explain_finds_any_id_in_any_launch(folder, monkeypatch, most):
    monkeypatch.setattr(lookup, "MAX_READ_WHOLE", most)
    odd = ["x" * 190, "ünï'\"%;--", "lone \ud800"]
    keeper = Keeper(folder, "old")
    keeper.serve(*odd, "cmpl-mine", more={attr.INPUT_TOKENS: 1 << 70})
    keeper.end()
    served(folder, 5, launch="new")
    for asked, id in [*zip(odd[:2], odd[:2], strict=True), ("mine", "cmpl-mine"), ("lone \\ud800", "lone \\ud800")]:
        assert ids(json.loads(command("explain", "--json", asked).stdout)) == [id]
    absent = command("explain", "nobody")
    assert (absent.exit_code, "Searched 2 launches" in absent.stderr) == (2, True)


def test_damage_costs_only_what_it_touches_and_is_said(folder):
    chunks = served(folder, 4)
    (file,) = folder.iterdir()
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE chunks SET requests = substr(requests, 1, 30) WHERE number = 1")
    found = report()
    assert ids(found) == sorted(id for at, (batch, _) in enumerate(chunks) if at != 1 for id in batch)
    assert "incomplete-data" in names(found)


def test_no_damage_to_a_file_gives_a_traceback_or_a_false_pass(folder, tmp_path):
    served(folder, 6)
    (file,) = folder.iterdir()
    whole, chance, right = file.read_bytes(), random.Random(0), report()["requests"]
    used = [at for at, byte in enumerate(whole) if byte]
    for turn in range(150):
        at = chance.choice(used)
        damaged = whole[:at] + (bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :] if turn % 5 else b"")
        (copy := tmp_path / f"{turn}.sqlite").write_bytes(damaged)
        result = command("report", "--json", copy)
        assert "Traceback" not in result.stderr, result.stderr
        assert (
            result.exit_code == 2 or not (found := json.loads(result.stdout))["healthy"] or found["requests"] == right
        )


def test_a_later_format_is_refused_by_name(folder):
    served(folder, 1)
    with closing(sqlite3.connect(next(folder.iterdir()))) as database:
        database.execute("PRAGMA user_version = 2")
    result = command("report")
    assert (result.exit_code, "Upgrade" in result.stderr) == (2, True)


def test_with_no_history_it_says_where_it_looked(folder):
    result = command("report", "--last", "1h")
    assert (result.exit_code, str(folder) in result.stderr) == (2, True)


NOW = datetime(2026, 1, 31, 14, 30, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "minutes_ago"),
    [
        *[
            ("20m", 20),
            ("1h30m ago", 90),
            ("-90s", 1.5),
            ("2026-01-31 14:05:00 UTC", 25),
            ("2026-01-31T15:05+01:00", 25),
        ],
        *[("14:05Z", 25), ("9:30 utc", 300), ("23:30Z", 900), ("15:05", 25), ("2026-01-31 15:05", 25)],
    ],
)
def test_times_as_people_write_them(monkeypatch, text, minutes_ago):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        found = window.moment(text, round(NOW * 1e9))
    time.tzset()
    assert NOW - found / 1e9 == pytest.approx(minutes_ago * 60)


@pytest.mark.parametrize(
    "words",
    [["--last", "10"], ["--last", "0s"], ["--since", "25:00"], ["--since", ""], ["--since", "1m", "--until", "2m"]],
)
def test_a_bad_window_is_a_usage_error(folder, words):
    served(folder, 1)
    result = command("report", *words)
    assert (result.exit_code, "Usage:" in result.stderr) == (2, True)
