"""Other engines, other OpenTelemetry packages and odd input in the same process."""

import pytest

from e2e.faults.toy import Toy

pytestmark = pytest.mark.engine
OTHER_DISTRO = """
from opentelemetry.instrumentation.distro import BaseDistro

class Distro(BaseDistro):
    def _configure(self, **_):
        print("their distro")

class Configurator:
    def configure(self, **_):
        print("their configurator")
"""


def test_two_engines_and_one_created_twice_stay_apart(tmp_path):
    code = """
def another():
    (made := Engine('toy', model='toy')).set_kv_cache(blocks=64, block_size=4, block_bytes=16)
    return made
other = another()
serve(['same'], at(4, lambda: serve(['same', 'more'], engine=other)))
serve(['same'], engine=another())
"""
    telemetry = Toy(tmp_path, code).finish().telemetry
    tokens = {point["engine.index"]: point.value for point in telemetry.points("tokens", {"token.type": "output"})}
    assert tokens == {0: 20, 1: 40, 2: 20}
    assert sorted(span["engine.index"] for span in telemetry.spans("request", {"request.id": "same"})) == [0, 1, 2]


def test_another_distro_and_configurator_win(tmp_path):
    (tmp_path / "theirs.py").write_text(OTHER_DISTRO)
    (metadata := tmp_path / "theirs-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    entries = (
        "[opentelemetry_distro]\ntheirs = theirs:Distro\n[opentelemetry_configurator]\ntheirs = theirs:Configurator\n"
    )
    (metadata / "entry_points.txt").write_text(entries)
    run = Toy(tmp_path, "serve()", {"PYTHONPATH": tmp_path}).finish()
    assert "their distro\ntheir configurator\n" in run.output
    assert len(run.telemetry.spans("request")) == 3


def test_a_disabled_sdk_disables_us(tmp_path):
    run = Toy(tmp_path, "serve()", {"OTEL_SDK_DISABLED": "true"}).finish()
    assert not run.telemetry.all_spans + run.telemetry.exports + run.log
    assert not run.journals.exists()


def test_ids_that_are_huge_repeated_or_not_unicode(tmp_path):
    code = r"serve(['x' * 300_000 + 'a', 'x' * 300_000 + 'b', '\ud800\x1b[2J']); serve(['again']); serve(['again'])"
    run = Toy(tmp_path, code, {"OTEL_LLM_INFERENCE_LOG_REQUESTS": "true"}).finish()
    ids = [span["request.id"] for span in run.telemetry.spans("request")]
    assert (len(ids), len(set(ids))) == (5, 4)
    assert [span["gen_ai.usage.output_tokens"] for span in run.telemetry.spans("request")] == [20] * 5
    assert max(span.size for span in run.telemetry.all_spans) < 4000
    assert "\x1b" not in run.output
