"""The series and spans of one engine, which docs/kubernetes.md gives. Run with -s to see them."""

from collections import Counter

import pytest

from otel_llm_inference.schema import registry
from support.launching import run_script

pytestmark = pytest.mark.engine
REQUESTS = 128
SCRIPT = f"""
from rig_engine import ARGUMENTS
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(**ARGUMENTS | {{"max_num_seqs": 64}}, num_gpu_blocks_override=2000, additional_config={{"step_ms": 20}})
    prompts = [{{"prompt_token_ids": [3 + at] * 200}} for at in range({REQUESTS})]
    llm.generate(prompts, SamplingParams(max_tokens=200, ignore_eos=True, detokenize=False), use_tqdm=False)
"""


def prometheus_series(point):
    """A histogram becomes its buckets, with one for the rest, its sum and its count."""
    return 1 if point.count is None else len(registry.METRICS[point.name].buckets) + 3


def test_series_and_spans_of_one_engine(tmp_path):
    telemetry = run_script(tmp_path, SCRIPT, environment="vllm").telemetry
    series = Counter()
    for point in telemetry.exports[-1]:
        series["hooks" if point.name.endswith("hook.status") else "others"] += prometheus_series(point)
    holders = max(len(telemetry.points("kv_cache.request.usage", export=each)) for each in telemetry.exports)
    requests = [span for span in telemetry.all_spans if span.name.startswith("llm_inference.request")]
    steps, root = telemetry.spans("step"), telemetry.span("startup")
    figures = {
        "series": dict(series),
        "OTLP points": len(telemetry.exports[-1]),
        "holders": holders,
        "spans a request": len(requests) / REQUESTS,
        "bytes a request": sum(span.size for span in requests) / REQUESTS,
        "step spans a second": len(steps) / (steps[-1].end - steps[0].start) * 1e9,
        "bytes a step span": max(span.size for span in steps),
        "start-up spans": sum(span.trace_id == root.trace_id for span in telemetry.all_spans),
    }
    print(figures)
    assert series.total() < 500
    assert (holders, figures["spans a request"]) == (33, 4)
    assert figures["bytes a request"] < 3000
    assert figures["bytes a step span"] < 2000
