"""A stand-in for a device: work is queued on it, and takes a set time."""

import gc
import time

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput


class Pending(AsyncModelRunnerOutput):
    def __init__(self, result, ready_at):
        self.result, self.ready_at = result, ready_at

    def get_output(self):
        time.sleep(max(0, self.ready_at - time.monotonic()))
        return self.result

    def get_kv_connector_output(self):
        return self.result.kv_connector_output


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


class Device:
    def __init__(self, options, truth):
        self.options, self.truth, self.ready_at = options, truth, 0
        if options.get("events"):
            self.stand_in_for_cuda_events()

    def run(self, step, tokens):
        seconds = self.options.get("step_ms", 0) / 1e3 + self.options.get("token_us", 0) * tokens / 1e6
        for kind, first, last, ms in self.options.get("faults", ()):
            if not first <= step <= last:
                continue
            if kind == "device":
                seconds += ms / 1000
            elif kind == "host":
                spin(ms / 1000)
            else:
                gc.unfreeze()
                gc.collect()
        self.truth.ran(seconds)
        self.ready_at = max(self.ready_at, time.monotonic()) + seconds
        if not self.options.get("is_async"):
            time.sleep(seconds)

    def stand_in_for_cuda_events(self):
        device = self

        class Event:
            """It has no `synchronize`, and like CUDA's it gives no time before it is done."""

            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.at = max(device.ready_at, time.monotonic())

            def query(self):
                return time.monotonic() >= self.at

            def elapsed_time(self, end):
                assert end.query()
                return (end.at - self.at) * 1000

        torch.cuda.Event, torch.cuda.is_initialized = Event, lambda: True
        torch.cuda.is_current_stream_capturing = lambda: False
