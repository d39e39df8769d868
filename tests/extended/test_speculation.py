"""Whether speculation pays, against reruns of real vLLM on the rig's made-up GPU."""

import json
import re

import pytest

from support.launching import PROGRAMS, Launch
from support.on_the_host import Shell, findings

pytestmark = pytest.mark.engine
NGRAMS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}


def served(folder, speculation):
    folder.mkdir()
    run = Launch(folder, ["python", PROGRAMS / "vllm_speculation.py", json.dumps(speculation)], "vllm").finish()
    return run, findings(Shell(run.blackbox).json("report")).get("speculation")


def test_the_advice_keeps_the_drafts_of_small_batches_and_ends_the_loss(tmp_path):
    first, found = served(tmp_path / "first", NGRAMS)
    assert found["severity"] == "warning"
    assert "without speculation at a batch of" in found["summary"]
    advised = json.loads("{" + re.search(r'set ("num_speculative.*\]\])', found["advice"])[1] + "}")
    second, found = served(tmp_path / "second", NGRAMS | advised)
    assert found is None
    assert 0 < 20 * second.telemetry.total("speculation.tokens") < first.telemetry.total("speculation.tokens")
