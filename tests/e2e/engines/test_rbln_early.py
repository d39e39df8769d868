"""vllm-rbln's 0.10 layout, on a STAND-IN of our own writing: its method names, with no vLLM behind them."""

from support.launching import run_script

RUNNER = """
from types import SimpleNamespace as Fields


def batch(size, query, computed):
    requests = [Fields(num_computed_tokens=computed)] * size
    return Fields(scheduled_new_reqs=requests, total_num_scheduled_tokens=size * query)


class RBLNModelRunner:
    max_num_tokens = 128
    bucketing_manager = Fields(decode_batch_buckets=[1, 4])

    def warm_up_model(self):
        for each in batch(1, 128, 0), batch(1, 1, 256), batch(4, 1, 256), batch(3, 1, 1):
            self._execute_dummy_requests(each)

    def _execute_dummy_requests(self, sched_output):
        self._prepare_inputs(sched_output)

    def _prepare_inputs(self, scheduler_output):
        self.requests = scheduler_output.scheduled_new_reqs
        query = scheduler_output.total_num_scheduled_tokens // len(self.requests)
        return *[None] * 5, query, 1 if len(self.requests) == 1 else 4, None, None

    def is_prefill_phase(self):
        return self.requests[0].num_computed_tokens == 0
"""
PROGRAM = """
import json

from vllm_rbln.v1.worker.rbln_model_runner import RBLNModelRunner, batch

from otel_llm_inference.capture import place, startup
from otel_llm_inference.schema import span

runner, used = RBLNModelRunner(), []
startup.begin()
with startup.task(span.WARMUP, None, 0):
    runner.warm_up_model()
startup.end(None, None)
place.current.set(place.Place(buckets=used))
runner._prepare_inputs(batch(1, 100, 0))
runner._prepare_inputs(batch(3, 1, 100))
print("RESULT", json.dumps(used))
"""


def test_phases_and_padding(tmp_path):
    module = tmp_path / "vllm_rbln/v1/worker/rbln_model_runner.py"
    module.parent.mkdir(parents=True)
    module.write_text(RUNNER)
    for package in module.parents[:3]:
        (package / "__init__.py").touch()
    run = run_script(tmp_path, PROGRAM)
    phases = [
        (each["phase"], each["batch.size"], each.get("bucket.shape")) for each in run.telemetry.spans("warmup.phase")
    ]
    assert phases == [
        ("prefill", 1, "batch=1 query=128"),
        ("decode", 1, "batch=1 query=1"),
        ("decode", 4, "batch=4 query=1"),
        ("sampler", 3, None),
    ]
    assert run.result == [["prefill", "batch=1 query=128", 1, 28], ["decode", "batch=4 query=1", 4, 1]]
