"""What the report says when real transformers is compiled again for another kind of cache."""

import pytest

from support.launching import PROGRAMS, Launch
from unit.report.reporting import data, missing, said

pytestmark = pytest.mark.engine


def test_the_cache_is_the_one_cause_and_the_model_is_named(tmp_path):
    command = ["otel-llm-inference", "run", "--out", "out", "--", "python", PROGRAMS / "transformers_recompiled.py"]
    truth = Launch(tmp_path, command, "transformers", {"HF_HUB_OFFLINE": "1"}, launcher=False).finish().result
    [finding] = [each for each in data(tmp_path / "out")["findings"] if each["severity"] != "note"]
    assert (finding["name"], finding["count"]) == ("late-compile", truth["late"])
    assert not missing(finding["summary"], truth["function"])
    assert finding["summary"].endswith(f"is {truth['sent']}, and was {truth['warmed']}.")
    assert finding["summary"].count("because") == 1
    assert not [word for word in ("size", "wrap") if word in said(finding)]
