"""A plugin's worker may split a step between `execute_model` and `sample_tokens` in its own way."""

import time

import pytest
from rig_engine import ARGUMENTS
from rig_worker import RigWorker
from vllm import LLM, SamplingParams

from otel_llm_inference import engines
from otel_llm_inference.journal import events, tail
from otel_llm_inference.settings import Settings
from support.in_memory import journal_here

pytestmark = pytest.mark.engine
calls = []


class SamplesAtOnce(RigWorker):
    def execute_model(self, output):
        start = time.monotonic_ns()
        result = super().execute_model(output) or self.sample_tokens(None)
        if tokens := output.total_num_scheduled_tokens:
            calls.append((start, time.monotonic_ns(), tokens))
        return result


def test_a_worker_that_samples_inside_execute_model_has_each_step_timed_once(monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING", False)
    with journal_here(Settings()) as journal:
        engines.install()
        try:
            llm = LLM(**ARGUMENTS, worker_cls=f"{__name__}.SamplesAtOnce", async_scheduling=False)
            llm.generate(
                {"prompt_token_ids": [5] * 20}, SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False)
            )
        finally:
            engines.uninstall()
        with journal.path.open("rb") as file:
            recorded = [event for each in tail.read(file).records for event in each.events]
    steps = [event for event in recorded if isinstance(event, events.StepExecuted)]
    assert [(step.number, step.tokens) for step in steps] == list(enumerate([20] + [1] * 7, 1))
    end_before = 0
    for step, (start, end, _) in zip(steps, calls, strict=True):
        assert end_before < step.start <= start < end <= step.end
        end_before = end
