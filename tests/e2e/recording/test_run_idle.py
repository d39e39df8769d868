"""An idle engine's recording stays as it is."""

import sys
from itertools import pairwise

from e2e.recording.running import run
from otel_llm_inference.report.load.selection import Index
from otel_llm_inference.schema import metric
from otel_llm_inference.store import contents
from support.launching import PROGRAMS
from unit.report.reporting import data


def what_it_says(chunk):
    series = contents.unpack(chunk.metrics, list[contents.Series])
    return [(each.metric, each.labels, each.value) for each in series if each.metric != metric.ENGINE_TIME.name]


def test_chunks_that_say_nothing_new_are_left_out(tmp_path):
    code = "serve(['a']); time.sleep(8); serve(['b'])"
    run(tmp_path, "--out", "out", "--", sys.executable, PROGRAMS / "toy_engine.py", code)
    index = Index((tmp_path / "out").glob("*.sqlite"))
    said = [what_it_says(each) for each in index.chunks(index.places) if not each.is_last]
    assert said
    assert all(earlier != later for earlier, later in pairwise(said))
    found = data(tmp_path / "out")
    assert (found["healthy"], found["totals"]["steps"]) == (True, 40)
    assert found["latency"]["inter_token_latency"]["source"] == "fine histogram"
