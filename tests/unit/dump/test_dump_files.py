"""The writer's files: rotation, caps and a failing disk."""

import errno
import os

import pytest

from otel_llm_inference.dump import series as series_module
from otel_llm_inference.dump.folder import Limits
from otel_llm_inference.dump.reader import Gap
from otel_llm_inference.dump.series import Series
from otel_llm_inference.dump.writer import Writer
from support import dumps
from support.dump_records import ROOMY, header, inputs_of, traffic, write

RECORDS, TRUTH = traffic(200)


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("inputs-*"))


def test_files_are_private_and_each_can_be_read_alone(tmp_path):
    folder = tmp_path / "dump"
    write(folder, RECORDS, Limits(8000, 1000, 1 << 30))
    assert inputs_of(dumps.steps(folder)) == TRUTH
    files, alone = sorted(folder.iterdir()), {}
    assert len(files) > 5
    assert {(file.stat().st_mode & 0o777, file.stat().st_size <= 8000) for file in files} == {(0o600, True)}
    assert folder.stat().st_mode & 0o777 == 0o700
    for file in files:
        alone |= inputs_of(dumps.steps(file.rename(tmp_path / "alone.jsonl")))
    assert alone == TRUTH


def test_the_backup_count_keeps_the_newest(tmp_path):
    write(tmp_path, RECORDS, Limits(8000, 2, 1 << 30))
    read = inputs_of(dumps.steps(tmp_path))
    assert len(list(tmp_path.iterdir())) == 3
    assert read == {number: TRUTH[number] for number in range(min(read), 201)}


def test_the_cap_holds_across_restarts_and_spares_other_files(tmp_path):
    (tmp_path / "notes.jsonl").write_text("mine\n" * 10_000)
    for launch in range(4):
        series = Series(tmp_path, header(f"{launch:012}"), Limits(8000, 100, 30_000))
        for record in RECORDS[:150]:
            series.write(record)
            assert size(tmp_path) <= 30_000
        series.close()
        assert series.lost == 0
    assert size(tmp_path) > 15_000
    assert not list(tmp_path.glob(f"inputs-{0:012}-*"))
    assert (tmp_path / "notes.jsonl").exists()


def test_open_files_are_never_removed_for_the_cap(tmp_path):
    writers = [Series(tmp_path, header(f"{at:012}"), Limits(8000, 1, 20_000)) for at in range(3)]
    for writer in writers:
        writer.write(RECORDS[0])
    assert [writer.lost for writer in writers] == [0, 0, 1]
    assert "cap on the folder's total" in writers[2].trouble
    assert len(list(tmp_path.iterdir())) == 2
    for writer in writers:
        writer.close()


def test_requests_larger_than_a_file_do_not_rotate_it_at_every_step(tmp_path):
    waiting = {"type": "request", "id": "large", "prompt": [7] * 50_000, "sampling": {}}
    write(tmp_path, [waiting, *RECORDS], Limits(8000, 1, 1 << 30))
    assert inputs_of(dumps.steps(tmp_path)) == TRUTH


@pytest.mark.parametrize("first_lost", [0, 100])
def test_a_full_disk_is_counted_marked_and_recovered_from(tmp_path, monkeypatch, first_lost):
    def fill_up(fd, data, write=os.write):
        write(fd, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(series_module, "RETRY_SECONDS", 0)
    series, lost = Series(tmp_path, header(), ROOMY), range(first_lost, first_lost + 30)
    for at, record in enumerate(RECORDS):
        with monkeypatch.context() as disk:
            if at in lost:
                disk.setattr(os, "write", fill_up)
            series.write(record)
    series.close()
    missing = {RECORDS[at]["step"] for at in lost if RECORDS[at]["type"] == "step"}
    assert (series.lost, len(list(tmp_path.iterdir()))) == (30, 1)
    assert dumps.events(tmp_path, Gap) == [("30 records were dropped (write failed)",)]
    assert inputs_of(dumps.steps(tmp_path)) == {number: rows for number, rows in TRUTH.items() if number not in missing}


def test_a_record_that_makes_no_sense_asks_the_engine_to_restate(tmp_path):
    writer = Writer(tmp_path, ROOMY)
    writer.take("0" * 12, [header(), *RECORDS[1:3]])
    assert writer.flush() | {"trouble": None} == {"lost": 2, "trouble": None, "restate": ["0" * 12]}
    writer.take("0" * 12, [header(), {"type": "gap", "records": 0, "cause": "write failed"}, *RECORDS])
    writer.close()
    assert inputs_of(dumps.steps(tmp_path)) == TRUTH
