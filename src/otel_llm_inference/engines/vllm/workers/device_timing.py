"""CUDA events round a worker's steps. They have hooks of their own, which are only there when they are asked for."""

from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.worker import device_timing
from otel_llm_inference.capture.worker.device_timing import DeviceTimer
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.log import logger
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.hot import ById, Hot

_timers: ById[DeviceTimer] = ById()  # by worker


def adopt(worker: Any, steps: WorkerSteps) -> None:
    """Call this once its device is set up."""
    if not launch.settings.device_timing:
        return
    if device_timing.is_on_cuda():
        _timers.attach(worker, DeviceTimer(steps))
        patcher.apply_to_class_of(worker, WORKER_HOOKS)
    elif steps.rank == 0:
        logger.warning("OTEL_LLM_INFERENCE_DEVICE_TIMING needs a worker on CUDA, so there is no step.device_time.")


def _execute(worker: Any, output: Any) -> DeviceTimer | None:
    if (timer := _timers.get(id(worker))) is None or not output.total_num_scheduled_tokens:
        return None
    timer.begin()
    return timer


def _executed(timer: DeviceTimer, worker: Any, output: Any, result: Any, error: BaseException | None) -> None:
    if result is not None or error is not None:  # else the step goes on in `sample_tokens`
        timer.end(error is not None)


def _sampled(_: int, worker: Any, grammar: Any, result: Any, error: BaseException | None) -> None:
    if timer := _timers.get(id(worker)):
        timer.end(error is not None)


WORKER_HOOKS = [
    Hook("vllm.device_timing.execute", "execute_model", Hot(_execute, _executed)),
    Hook("vllm.device_timing.sample", "sample_tokens", Hot(None, _sampled), optional=True),
]
