"""Recordings as people move them: each gives the same report, or a message that names the cause."""

import gzip
import io
import os
import shutil
import tarfile
import zipfile

import pytest

from otel_llm_inference.store import copies
from otel_llm_inference.store.folder import Limits
from unit.report.reporting import SAMPLES
from unit.store.test_windows import command, ids, names, report, served

RUN = SAMPLES / "recording-v2"
(SEGMENT,) = RUN.glob("*.sqlite")


def tarred(data):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        archive.add(SEGMENT, "a.sqlite")
    return out.getvalue()


def zipped(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.sqlite", data)
    return out.getvalue()


@pytest.mark.parametrize("name", ["a.sqlite.gz", "a.sqlite", "incident (1)"])
def test_a_gzipped_file_is_read_whatever_its_name(tmp_path, name):
    (copy := tmp_path / name).write_bytes(gzip.compress(SEGMENT.read_bytes()))
    copy.chmod(0o400)
    assert report(copy) == report(SEGMENT)


def test_a_folder_of_gzipped_files_is_read(tmp_path):
    for each in RUN.iterdir():
        (tmp_path / f"{each.name}.gz").write_bytes(gzip.compress(each.read_bytes()))
    assert report(tmp_path) == report(RUN)


def test_unzipping_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MAX_UNZIPPED_BYTES", 1)
    (copy := tmp_path / "a.sqlite.gz").write_bytes(gzip.compress(SEGMENT.read_bytes() + bytes(2 << 20)))
    assert "Unzip it yourself" in command("report", copy).stderr


@pytest.mark.parametrize("name", ["a.sqlite", "a.db"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:30_000], f"cut short, at 30,000 of {SEGMENT.stat().st_size:,} bytes"),
        (lambda data: gzip.compress(data)[:-100], "gzip file is cut short"),
        (lambda data: data.replace(b"\n", b"\r\n"), "rewritten as text"),
        (lambda data: data.decode("cp437").encode("utf-16"), "rewritten as text"),
        (lambda data: data.decode(errors="replace").encode(), "rewritten as text"),
        (lambda data: b"Read launch one.\n" + data, "text before the recording"),
        (tarred, "an archive"),
        (zipped, "an archive"),
    ],
)
def test_what_spoilt_a_file_is_named(tmp_path, name, spoil, cause):
    (copy := tmp_path / name).write_bytes(spoil(SEGMENT.read_bytes()))
    result = command("report", copy)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(("text", "cause"), [("", "this is empty"), ("error: no such pod", "'error: no such pod'")])
def test_a_save_that_failed_is_named(tmp_path, text, cause):
    (copy := tmp_path / "incident.sqlite").write_text(text)
    assert cause in command("report", copy).stderr


def test_a_pipe_is_named():
    out, into = os.pipe()
    with open(out, "rb"):
        with open(into, "wb") as file:
            file.write(SEGMENT.read_bytes()[:4096])
        assert "cannot be read from a pipe" in command("report", f"/dev/fd/{out}").stderr


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_folder_that_lost_any_one_file_is_incomplete(tmp_path, lose):
    served(whole := tmp_path / "whole", 30, Limits(512 << 10))
    files = [*whole.iterdir()]
    assert len(files) > 2
    for each in files:
        lose((copy := shutil.copytree(whole, tmp_path / each.stem)) / each.name)
        found = report(copy)
        assert len(ids(found)) < len(ids(report(whole)))
        assert names(found) == ["incomplete-data"], each.name
