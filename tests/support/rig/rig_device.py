"""A stand-in for a device: work is queued on it, and takes a set time."""

import ctypes
import gc
import json
import random
import threading
import time
from pathlib import Path

import torch
from measured_curve import curve_named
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


def keep_the_gil(seconds):
    """Each call outlasts several steps, since an asynchronous device hides a wait that is shorter than one."""
    rows, end = [{"at": at} for at in range(300_000)] * 4, time.monotonic() + seconds
    while time.monotonic() < end:
        json.dumps(rows)


def collect_for(seconds):
    gc.unfreeze()
    end = time.monotonic() + seconds
    gc.collect()
    while time.monotonic() < end:
        gc.collect()


def compile_for(seconds, size):
    def slow_backend(graph, inputs):
        time.sleep(seconds)
        return graph.forward

    torch._dynamo.reset()
    torch.compile(lambda batch: batch.cos(), backend=slow_backend)(torch.zeros(size))


class Device:
    def __init__(self, options, truth):
        self.options, self.truth, self.ready_at = options, truth, 0
        self.faults = [*options.get("faults", ())]
        self.order = options.get("orders") and Path(options["orders"], "order.json")
        self.steps, self.ordered_until, self.layout = 0, None, None
        self.curve = options.get("curve") and curve_named(options["curve"])
        self.chance = random.Random(0)
        if options.get("events"):
            self.stand_in_for_cuda_events()

    def take_order(self, step):
        """The file has a fault's kind, steps and ms, and is removed when the fault is over."""
        if self.ordered_until is None and self.order.exists():
            kind, steps, ms = json.loads(self.order.read_text())
            self.ordered_until = step + steps
            self.faults = [(kind, step, step + steps - 1, ms)]
        elif step == self.ordered_until:
            self.ordered_until = None
            self.order.unlink()

    def wait_in_launch(self, layout):
        syncs, has_changed, self.layout = self.options.get("syncs"), layout != self.layout, layout
        if syncs == "always" or (syncs == "change" and has_changed):
            time.sleep(max(0, self.ready_at - time.monotonic()))

    def run(self, tokens, rows=()):
        """Each row is a request's tokens in this step, and those that it had computed before."""
        step = self.steps = self.steps + 1
        seconds = self.options.get("step_ms", 0) / 1e3 + self.options.get("token_us", 0) * tokens / 1e6
        if self.curve and rows:
            seconds += self.curve.seconds(rows) * self.chance.gauss(1, self.options.get("noise", 0))
        if self.order:
            self.take_order(step)
        for kind, first, last, ms in self.faults:
            if not first <= step <= last:
                continue
            if kind == "device":
                seconds += ms / 1000
            elif kind == "host":
                spin(ms / 1000)
            elif kind == "holding the GIL":
                ctypes.PyDLL(None).usleep(ms * 1000)
            elif kind == "another thread":
                threading.Thread(target=keep_the_gil, args=(ms / 1000,), name="saver").start()
            elif kind == "double on device":
                seconds *= 2
            elif kind == "double on host":  # an asynchronous device hides the first half
                spin(seconds * (2 if self.options.get("is_async") else 1))
            elif kind == "compile":
                compile_for(ms / 1000, step)
            else:
                collect_for(ms / 1000)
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
