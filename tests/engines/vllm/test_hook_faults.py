"""Each hook's target in turn is missing, has other arguments or returns another type. Only that hook stops."""

import os
import time
from functools import cache
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from engines.vllm import direct_count, hook_workloads
from engines.vllm.hook_faults import FAULTS, Unknown, breaking
from engines.vllm.reporting import Reporter
from otel_llm_inference import launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.engines import torch, vllm
from otel_llm_inference.engines.vllm import stock_classes
from otel_llm_inference.engines.vllm.core import per_step
from otel_llm_inference.journal import events
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.patching import guard, patcher
from otel_llm_inference.patching.hook import watcher
from otel_llm_inference.reporter.follower import Follower
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.kv_cache.prefixes import tree as prefix_tree
from support.in_memory import journal_here

pytestmark = pytest.mark.engine

FIRST_HOOKS = [*vllm.HOOKS, *torch.HOOKS]
HOOKS = {hook.name: hook for hook in [*stock_classes.applied_by(vllm.HOOKS), *FIRST_HOOKS]}
# Only a server, several processes, a compiled model or a GPU runner calls these.
UNREACHED = (
    "vllm.device_timing",  # it needs a setting, and CUDA events
    "torch.compile.cache",
    "vllm.async_",
    "vllm.compile_cache",
    "vllm.core_launch",
    "vllm.cuda_graph.older.",
    "vllm.lockstep.",
    "vllm.nixl.",
    "vllm.ray.",
    "vllm.request.asked_async",
    "vllm.request.chunk",
    "vllm.response.",
    "vllm.server",
    "vllm.tracing",
    "vllm.unseen_server.",
)
LONG_NS = 100 * 10**9
# A figure, and the only hooks whose failure may change it.
SOURCES = {
    "input tokens": {"vllm.scheduler.add", "vllm.scheduler.schedule"},
    "output tokens": {"vllm.scheduler.update"},
    "computed tokens": {"vllm.scheduler.schedule"},
    "preemptions": {"vllm.scheduler.preempt"},
    "request": set(),
    "startup": set(),
    "model.load": {"vllm.worker.load_model"},
    "kv_cache.init": {"vllm.worker.kv_cache", "vllm.worker.kv_resize"},
    "compile": {"torch.compile", "torch.aot_compile", "torch.aot_load"}
    | {f"{each}.cuda_graph.{part}" for each in ("torch", "vllm") for part in ("begin", "end", "capture", "size")},
}


def ids_under(value, seen):
    """The request ids that one of our objects keeps, anywhere."""
    if isinstance(value, str):
        return {value}
    is_ours = type(value).__module__.startswith("otel_llm_inference")
    if id(value) in seen or not (is_ours or isinstance(value, dict | list | set | tuple)):
        return set()
    seen.add(id(value))
    if isinstance(value, dict | list | set | tuple):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
    else:
        slots = [slot for kind in type(value).__mro__ for slot in vars(kind).get("__slots__", ())]
        if isinstance(value, prefix_tree.Node):  # it names one earlier request for as long as the bounded tree has it
            slots.remove("user")
        parts = [*getattr(value, "__dict__", {}).values(), *(getattr(value, slot, None) for slot in slots)]
    return set().union(*(ids_under(part, seen) for part in parts))


class Ahead:
    """Gives an exporter every time as so much later."""

    def __init__(self, exporter):
        self._exporter, self.by = exporter, 0

    def __getattr__(self, name):
        return getattr(self._exporter, name)

    def feed(self, records):
        def moved(event):
            is_step = isinstance(event, events.StepExecuted)
            return replace(event, start=event.start + self.by, end=event.end + self.by) if is_step else event

        self._exporter.feed(replace(each, time=each.time + self.by, events=map(moved, each.events)) for each in records)

    def tick(self, time):
        self._exporter.tick(time + self.by)


class Run:
    """The reporter's clock runs 12 s ahead for each step, and far longer wherever the engine rests."""

    def __init__(self, workload, name=None, fault=None):
        settings = Settings(step_spans="none")
        self.wrong_pools, self.kept_ids, self.open_work = [], set(), []
        with (
            journal_here(settings, measures_fill=False) as journal,
            breaking(name, fault) as self.called,
            patch.object(compiles, "home", place.NOWHERE),
        ):
            self.reporter = Reporter(settings)
            self._exporter, self._ahead = self.reporter.exporter, Ahead(self.reporter.exporter)
            self.reporter.follower = Follower(Journals(journal.path.parent), self._ahead)
            try:
                patcher.apply_on_import(FIRST_HOOKS)
                self.outputs = workload(self._rest)
                self._rest("over")
                self.states = guard.states()
                launch.record(events.ProcessEnding(None))
                self.reporter.read()
                self._exporter.process_ended(os.getpid(), time.monotonic_ns() + self._ahead.by)
            finally:
                self.reporter.follower.finish()
                patcher.remove_all()
                startup.forget()
                startup._prelude.clear()
        self.reporter.read()

    def _rest(self, why, idle_scheduler=None):
        self.reporter.read()
        self._ahead.by += 12 * 10**9 if why == "step" else LONG_NS
        self.reporter.read()
        self.open_work += self._exporter.launch.preparation.open.values()
        if idle_scheduler is not None:
            counted = direct_count.pool_states(idle_scheduler.kv_cache_manager.block_pool)
            usage = self.reporter.series("kv_cache.usage", "tier", "kv_cache.state")
            if {state: usage.get(("device", state)) for state in counted} != counted:
                self.wrong_pools.append((usage, counted))
            self.reporter.sent()
            engines = self._exporter.launch.engines.values()
            bounded = {
                id(each) for engine in engines for each in (engine.steps.in_flight, engine.open_requests._unqueued)
            }
            self.kept_ids = ids_under([per_step.watches.get(id(idle_scheduler)), self._exporter], bounded)

    def figures(self):
        series, tokens = self.reporter.series, self.reporter.series("tokens", "token.type")
        return {
            "input tokens": tokens.get("input"),
            "output tokens": tokens.get("output"),
            "computed tokens": series("step.tokens", "phase").get("prefill", 0) > 0
            and sum(series("step.tokens", "phase").values()),
            "preemptions": series("preemptions", "preemption.mode").get("recompute"),
        } | {name: len(self.reporter.spans(name)) for name in SOURCES if " " not in name and name != "preemptions"}


@cache
def sound(workload):
    return Run(workload)


@cache
def workload_calling(name):
    return next((each for each in hook_workloads.WORKLOADS if name in sound(each).called), None)


@pytest.mark.parametrize("workload", hook_workloads.WORKLOADS)
def test_with_no_fault_no_hook_fails(workload):
    run = sound(workload)
    assert set(run.states.values()) == {"active"}, run.states
    assert not run.wrong_pools + run.open_work + run.reporter.spans("stall") + run.reporter.spans("crash")


def test_the_workloads_reach_every_hook_that_one_process_can():
    assert sound(hook_workloads.native).figures()["preemptions"] > 0
    unreached = {name for name in HOOKS if workload_calling(name) is None}
    assert [name for name in unreached if not name.startswith(UNREACHED)] == []


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", HOOKS)
def test_only_that_hook_stops(name, fault):
    workload = workload_calling(name)
    if workload is None and fault != "missing":
        check_reader_alone(HOOKS[name])
        return
    workload = workload or hook_workloads.sliding
    expected, run = sound(workload), Run(workload, name, fault)
    assert run.outputs == expected.outputs
    assert {each for each, state in run.states.items() if state != "active"} <= {name}
    assert run.reporter.series("dropped", "dropped.reason")["error"] == 0
    assert [span.status.description for kind in ("stall", "crash") for span in run.reporter.spans(kind)] == []
    assert not run.open_work
    assert not run.wrong_pools
    assert not {id for id in run.kept_ids if id.startswith("0-")}, "requests of two rounds ago"
    unaffected = [figure for figure, sources in SOURCES.items() if name not in sources]
    assert {each: run.figures()[each] for each in unaffected} == {each: expected.figures()[each] for each in unaffected}


def check_reader_alone(hook):
    """With no workload to call its target, the reader is given nothing that it knows."""
    result, contained = Unknown(None), guard.Guard(hook.name)
    watch = watcher(hook.reader, contained, dict.fromkeys(hook.needs, 0), None)
    for _ in range(guard.FAILURES_BEFORE_STOPPING + 1):
        assert watch(lambda *_: result, Unknown(None), (Unknown(None),), {}) is result
    startup.forget()
    assert place.here() is place.NOWHERE
