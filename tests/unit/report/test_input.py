"""The forms that a file may take, and what is said about one that cannot be read."""

import codecs
import gzip
import json
import random
import shutil

import pytest

from otel_llm_inference.report.load import documents, otlp, reading
from unit.report.reporting import RECORDING, data, missing, report

LINES = [line for file in sorted(RECORDING.iterdir()) for line in file.read_bytes().splitlines()]
WHOLE = b"\n".join(LINES) + b"\n"
FOREIGN = b'{"resourceSpans":[{"scopeSpans":[{"scope":{"name":"shop"},"spans":[{"name":"llm_inference.crash"}]}]}]}'
FORMS = {
    "gzip": gzip.compress(WHOLE),
    "gzip in parts": b"".join(gzip.compress(line + b"\n") for line in LINES),
    "byte-order marks": b"\n".join(codecs.BOM_UTF8 + line for line in LINES),
    "utf-16": WHOLE.decode().encode("utf-16"),
    "utf-16, big end first": codecs.BOM_UTF16_BE + WHOLE.decode().encode("utf-16-be"),
    "utf-16 with no mark": WHOLE.decode().encode("utf-16-le"),
    "crlf and blank lines": b"\r\n" + b"\r\n \r\n".join(LINES),
    "pretty": "\n".join(json.dumps(json.loads(line), indent=2) for line in LINES).encode(),
    "array": b"[" + b",\n".join(LINES) + b"]",
    "reversed": b"\n".join(reversed(LINES)),
    "among empty exports": b"{}{} {}\n" * 9999 + b"\n{}".join(LINES) + b"{}",
    "twice": WHOLE * 2,
    "other services": FOREIGN + b'\n{}\n{"resourceLogs":[]}\n' + WHOLE,
}


@pytest.fixture(scope="module")
def expected():
    return data(RECORDING)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "in.json"


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_report(file, form, expected, monkeypatch):
    monkeypatch.setattr(documents, "_CHUNK", 4099)
    file.write_bytes(FORMS[form])
    assert data(file) == expected


def test_several_files(expected):
    assert data(*RECORDING.iterdir(), RECORDING) == expected


def test_a_line_may_be_torn_or_a_chunk_end_anywhere(file, monkeypatch):
    line = '{"resourceLogs":[{"a":[true,null,-1.5e+3,"é\\u00e9\\"\\ud83d\\ude00"]}]}'.encode()
    for cut in range(1, len(line)):
        monkeypatch.setattr(documents, "_CHUNK", cut)
        monkeypatch.setattr(documents, "_LONGEST_READ", 1)
        for ending in b"", b"\r\n":
            file.write_bytes(line + b"\n" + line[:cut] + ending)
            reader = documents.Documents(otlp.from_line)
            whole, (number, skipped) = reader.of(file)
            assert (whole, number, "cut short" in skipped.cause) == ((1, json.loads(line)), 2, True)


def test_a_gzip_file_that_is_still_being_written(file, expected):
    file.write_bytes(gzip.compress(WHOLE + LINES[0])[:-40])
    result = report("--json", file)
    assert json.loads(result.stdout)["requests"] == expected["requests"]
    assert not missing(result.stderr, f"line {len(LINES) + 1}", "cut short")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{}\n\nINFO started\n", ", line 3: this is not JSON. It starts with 'INFO started'"),
        (b'{}\n{"resourceSpans":[{"a\n{}\n', ", line 2: the JSON on this line is cut short, and it is not the last"),
        (b'{"resourceSpans":[\n{}\n', ", line 1: the JSON that starts here is never closed"),
        (b'{\n "a": 1,\n "b" 2,\n "c": 3\n}', ", line 3: invalid JSON in column 6: Expecting ':'"),
        (b'{}\n{"a": 1,}', ", line 2: invalid JSON in column"),
        (b'{}\n{"data": []}', ", line 2: this is JSON, but not an OTLP export: it has data"),
        (b"[5]", ", line 1: this is JSON, but not an object"),
        (
            b'{"resourceSpans": 5}',
            ", line 1: this is not valid OTLP/JSON. Expected `array`, got `int` - at `$.resourceSpans`",
        ),
        (b'{}\n{"a": "caf\xe9"}\n', ", line 2: byte 0xe9 is not UTF-8"),
        (b"[" * 100_000, ", line 1: the JSON is too deep"),
        (b"\0\0\1\2\n\3", ": this is not text"),
        (b"\x28\xb5\x2f\xfd....", ": this is compressed with zstd"),
        (b"\x1f\x8b" + bytes(30), ": the gzip data is damaged"),
        (b"", ": there is no span or metric from an engine"),
        (FOREIGN, ": there is no span or metric from an engine"),
        (
            WHOLE.replace(b'version","value":{"intValue":"1"', b'version","value":{"intValue":"2"'),
            ", line 1: this was recorded with schema version 2, and this release reads up to 1. Upgrade",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_file_the_line_and_the_cause(file, content, message):
    file.write_bytes(content)
    result = report("--fail-on", "leak", file)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"Error: {file}{message}" in result.stderr


@pytest.mark.parametrize(("limit", "message"), [("MAX_IN_ALL", "Give fewer files"), ("MAX_IN_DOCUMENT", "line 1: one")])
def test_the_limits_count_unzipped_text(file, monkeypatch, limit, message):
    monkeypatch.setattr(documents, limit, 1 << 20)
    file.write_bytes(gzip.compress(b"[" + b" " * (3 << 20) + b"]"))
    assert message in report(file).stderr


TORN = LINES[0][:200]
DAMAGE = {
    "a torn line": (TORN + b"\n", "cut short"),
    "a torn line that the next one continues": (TORN, "invalid JSON"),
    "a line torn where a value is due": (b'{"resourceSpans":[\n', "line 2"),
    "NUL bytes": (bytes(70_000), "NUL bytes"),
    "a torn line and NUL bytes": (TORN + bytes(99) + b"\n", "NUL bytes"),
    "a log line": (b"INFO started\n", "not JSON"),
    "a byte that is not UTF-8": (b'{"resourceSpans": "caf\xe9"}\n', "not UTF-8"),
    "a field of the wrong type": (b'{"resourceSpans": 5}\n', "not valid OTLP"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("lines_before", [1, len(LINES)])
def test_damage_is_skipped_and_named_and_the_run_is_not_vouched_for(file, expected, monkeypatch, damage, lines_before):
    monkeypatch.setattr(documents, "_CHUNK", 4099)
    monkeypatch.setattr(documents, "_LONGEST_READ", 7)
    content, cause = DAMAGE[damage]
    lines = [line + b"\n" for line in LINES]
    file.write_bytes(b"".join([*lines[:lines_before], content, *lines[lines_before:]]))
    found = data(file)
    assert [found[key] for key in ("requests", "totals")] == [expected[key] for key in ("requests", "totals")]
    (warning,) = found["warnings"]
    assert not missing(warning, str(file), "skipped")
    assert cause in warning or lines_before > 1 or "due" in damage
    assert "incomplete-data" in [each["name"] for each in found["findings"]]


@pytest.mark.parametrize("stray", [b'{"ttft": 1}', b"[1, 2]", b'{"torn": ', b'{"a": 1}\n{b\n' * 5000], ids=range(4))
def test_a_stray_file_is_named_and_is_no_loss(tmp_path, expected, stray):
    folder = shutil.copytree(RECORDING, tmp_path / "one")
    (folder / "results.json").write_bytes(stray)
    found = data(folder)
    (warning,) = found.pop("warnings")
    assert (found | {"warnings": []}, "results.json" in warning) == (expected, True)


@pytest.mark.parametrize(("error", "code"), [(MemoryError, 2), (ZeroDivisionError, 2), (KeyboardInterrupt, 130)])
def test_only_a_finding_exits_1(monkeypatch, error, code):
    def fail(*_):
        raise error

    monkeypatch.setattr(otlp, "from_line", fail)
    assert report("--fail-on", "any", RECORDING).exit_code == code


def test_paths_that_are_no_recording(tmp_path):
    shutil.copytree(RECORDING, tmp_path / "one")
    assert "No such file" in report(tmp_path / "absent").stderr
    assert f"Name one recording, such as {tmp_path / 'one'}." in report(tmp_path).stderr


def test_segments_lost_to_the_cap_are_mentioned(tmp_path):
    folder = shutil.copytree(RECORDING, tmp_path / "one")
    (folder / "traces-000004.jsonl").write_text("{}\n")
    (warning,) = data(folder)["warnings"]
    assert not missing(warning, "2", "4", "traces")
    assert warning in report(folder).stderr
    assert report("--fail-on", "incomplete-data", folder).exit_code == 1


def test_attributes_of_any_type_and_size_still_give_a_report(file):
    chance = random.Random(7)
    odd = [{}, {"stringValue": ""}, {"boolValue": True}, {"doubleValue": "NaN"}, {"doubleValue": -1e17}]
    odd += [{"intValue": number} for number in (0, -5, 2**63 - 1)]
    odd += [{"arrayValue": {"values": [each, each]}} for each in odd]

    def damage(node):
        return (
            node | {"value": chance.choice(odd)}
            if "key" in node and "schema" not in node["key"] and chance.random() < 0.1
            else node
        )

    for _ in range(20):
        file.write_text("\n".join(json.dumps(json.loads(line, object_hook=damage)) for line in LINES))
        result = report("--json", "--html", file.with_suffix(".html"), file)
        assert result.exit_code == 0
        assert len(json.loads(result.stdout, parse_constant=pytest.fail)["requests"]) == 6


@pytest.mark.parametrize("around", [b"[%b{}]", b'{"resourceSpans":[%b{}]}', b'{"other":[%b{}]}'])
@pytest.mark.parametrize("empty", [b"{},", b"[],", b"{},\n", b"0,", b"1.5,", b'"",', b'"ab",', b'{"":{}},'])
def test_millions_of_empty_values_are_refused_before_they_are_parsed(file, around, empty):
    file.write_bytes(around % (empty * 6_000_000))
    result = report(file)
    assert (result.exit_code, "line 1: the JSON from here on has over a million" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("value", "count"),
    [
        (b'{"intValue":"1"},', 1_500_000),
        (b'{"count":"1","sum":1,"scale":0,"positive":{"offset":0,"bucketCounts":[%b"1"]}},' % (b'"0",' * 319), 5000),
        (b'{"stringValue":"\\"%b"},' % (b"[1,2]," * 5000), 500),
    ],
    ids=["attributes", "buckets", "JSON in strings"],
)
def test_the_densest_telemetry_is_not_taken_for_empty_values(file, expected, value, count):
    file.write_bytes(b'{"resourceLogs":[{"values":[%b{}]}]}\n' % (value * count) + WHOLE)
    assert data(file) == expected


def test_what_comes_before_millions_of_empty_values_is_read(file, expected):
    file.write_bytes(b"\n".join([*LINES, b"[%b{}]" % (b"{}," * 2_000_000)]))
    found = data(file)
    assert found["requests"] == expected["requests"]
    assert f"line {len(LINES) + 1}: the JSON from here on" in found["warnings"][0]


def test_a_benchmarks_millions_of_times_beside_a_recording_are_no_loss_of_telemetry(file):
    file.write_bytes(WHOLE)
    (other := file.with_name("bench.json")).write_bytes(b'{"itls":[%b0]}' % (b"0.01," * 2_000_000))
    recorded = reading.read([file, other])
    assert (recorded.damage, len(recorded.warnings)) == ([], 1)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_long_document_of_something_else_is_skipped_unparsed_and_what_follows_is_read(file, expected, indent):
    other = json.dumps([{"name": "n" * 200, "value": 1.5}] * 100_000, indent=indent)
    file.write_bytes(other.encode() + b"\n" + WHOLE)
    found = data(file)
    assert found["requests"] == expected["requests"]
    assert ["line 1: the JSON that starts here has no spans or metrics" in each for each in found["warnings"]] == [True]


def test_our_own_long_outputs_beside_a_recording_are_ignored(file, expected):
    file.write_bytes(WHOLE)
    report(file, "--perfetto", trace := file.with_name("trace.json"))
    opening, *events, ending = trace.read_text().splitlines()
    trace.write_text("\n".join([opening, *events * (20_000_000 // len("".join(events))), ending]))
    saved = file.with_name("report.json")
    saved.write_text(json.dumps(expected | {"requests": expected["requests"] * 4000}, indent=2))
    assert min(trace.stat().st_size, saved.stat().st_size) > 20_000_000
    assert reading.read([file, trace, saved]).warnings == []
