"""Journals of real launches give the spans and metrics that are stored beside them.

These show that a change has left the signals alone. Other tests show that the signals are right. After a change that is
meant to alter them, read the differences, and run this file with UPDATE_SIGNALS=1 to store the new ones.
"""

import gzip
import os

import pytest

from support import recorded_launches
from support.launching import CHECKOUT

pytestmark = pytest.mark.slow
LAUNCHES = sorted((CHECKOUT / "tests/samples/launches").glob("*.json.gz"))


@pytest.mark.parametrize("path", LAUNCHES, ids=lambda path: path.name.removesuffix(".json.gz"))
def test_a_launch_gives_its_stored_signals(path):
    found = recorded_launches.signals(recorded_launches.load(path))
    stored = path.with_name(path.name.replace(".json.", ".signals."))
    if os.environ.get("UPDATE_SIGNALS"):
        stored.write_bytes(gzip.compress("\n".join(found).encode(), mtime=0))
    expected = gzip.decompress(stored.read_bytes()).decode().split("\n")
    assert sorted({*found} - {*expected})[:3] == sorted({*expected} - {*found})[:3]
    assert found == expected
