"""The start-up trace, which all of an engine's processes share, and this process's stage."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from otel_llm_inference import ids, launch
from otel_llm_inference.capture import place, startup_errors, startup_waits
from otel_llm_inference.capture.place import Task
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import (
    AttributeValue,
    StartupBegan,
    StartupEnded,
    StartupWaited,
    TaskBegan,
    TaskEnded,
)
from otel_llm_inference.patching import errors, import_clock, patcher
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.schema import attr, span, waits

IDS_VARIABLE = "_OTEL_LLM_INFERENCE_STARTUP"

stage = "unknown"
_role: dict[str, AttributeValue] = {}
_root: SpanIds | None = None
_root_pid = _began = 0  # of the process that began it, and when
_has_only_dummy_inputs = True
_first_of_process = True
_first_request = threading.Lock()
# Work done before it was certain that an engine would start: span name -> start, end and attributes.
_prelude: dict[str, tuple[int, int, dict[str, AttributeValue]]] = {}


def act_as(role: str) -> None:
    """The first role holds: an engine core that runs its own worker is still the engine core."""
    _role.setdefault(attr.ROLE, role)


def note_prelude(name: str) -> Iterator[None]:
    """Time a call that may lead to no engine. It is reported only if one starts."""
    _note_imports()
    start, waited = time.monotonic_ns(), dict[tuple[str, str], float]()
    with startup_waits.sampled(waited):
        yield
    _prelude[name] = start, time.monotonic_ns(), {**waits.as_attributes(waited)}


def configuring(call: Call) -> Around:
    """A reader for the call that builds an engine's configuration, which is where most mistakes are refused."""
    yield from note_prelude(span.ENGINE_CONFIG)
    if call.error is not None:
        fail_early(call.error, span.ENGINE_CONFIG)


def parsing_flags(call: Call) -> Around:
    """A reader for the call that parses a server's command line."""
    yield
    if refusal := startup_errors.of_parser(call.error):
        fail_early(refusal)


def _note_imports() -> None:
    if imports := import_clock.stop():
        times = {attr.IMPORTS_CPU_SECONDS: imports.on_cpu, attr.IMPORTS_CPU_WAIT_SECONDS: imports.waiting_for_cpu}
        known: dict[str, AttributeValue] = {key: each / 1e9 for key, each in times.items() if each is not None}
        if imports.without_bytecode is not None:
            known[attr.IMPORTS_WITHOUT_BYTECODE] = round(imports.without_bytecode, 2)
        if imports.pause:
            known |= {attr.IMPORTS_PAUSE_SECONDS: imports.pause / 1e9, attr.IMPORTS_PAUSE_PLACE: imports.pause_place}
        _prelude[span.IMPORTS] = imports.start, imports.end, known


def inherited() -> SpanIds | None:
    return SpanIds(*map(int, os.environ[IDS_VARIABLE].split())) if IDS_VARIABLE in os.environ else None


def begin(engine: str | None = None, has_only_dummy_inputs: bool = True, since: int | None = None) -> SpanIds:
    """Say that an engine is starting, in this process or in the parent that started it.

    The engines that we hook warm up on made-up inputs. A program that uses the API may warm up on real prompts.
    """
    global _root, _root_pid, _began, _has_only_dummy_inputs, _first_of_process, stage
    _has_only_dummy_inputs = has_only_dummy_inputs
    _note_imports()
    _root = _root or inherited()
    if _root is None:
        _root, _root_pid = ids.new_trace(), os.getpid()
        starts = [since or time.monotonic_ns(), *(start for start, _, _ in _prelude.values())]
        if _first_of_process:
            starts.append(_process_start())
        _began = min(starts)
        launch.record_lasting(StartupBegan(*_root, _began))
        os.environ[IDS_VARIABLE] = f"{_root.trace_id} {_root.span_id}"
    _first_of_process, stage = False, "warmup"
    while _prelude:
        name, (start, end, known) = _prelude.popitem()
        past_task(_root, name, start, end, engine, None, **known)
    patcher.report_moved_modules()
    return _root


def past_task(
    above: SpanIds,
    name: str,
    start: int,
    end: int,
    engine: str | None,
    rank: int | None,
    error: tuple[str, str] | None = None,
    /,
    **attributes: AttributeValue,
) -> None:
    done = ids.child_of(above)
    launch.record(TaskBegan(*done, above.span_id, name, start, engine, rank))
    launch.record(TaskEnded(done.span_id, end, attributes | _role, error))


def part(call: Call) -> Around:
    """A reader for a call that builds some of the engine, and has no span of its own."""
    root, waited = begin(), dict[tuple[str, str], float]()
    with startup_waits.sampled(waited):
        yield
    # What another process does meanwhile is that one's to tell.
    own = waits.bounded({key: seconds for key, seconds in waited.items() if key[0] != waits.PEER})
    launch.record(StartupWaited(root.trace_id, own))
    _note_error(call.error, "warmup")


def _note_error(error: BaseException | None, in_stage: str, rank: int | None = None) -> None:
    if error is not None and _root is not None:
        role = str(_role[attr.ROLE]) if _role else None
        if event := startup_errors.as_event(_root.trace_id, error, lambda each: _described(each, in_stage), role, rank):
            launch.record(event)


def is_unfinished() -> bool:
    """No engine has yet become ready in this process, or failed to."""
    return _first_of_process or (_root is not None and stage == "warmup")


def fail_after_all(error: BaseException) -> None:
    """The engine became ready, and the server in front of it then failed to start."""
    begin(since=_began or None)
    end(None, error)


def fail_early(error: BaseException, during: str | None = None) -> None:
    """A start-up has failed before there was an engine. `during` names the prelude that the error ended."""
    global stage
    _note_imports()
    failed, stage_before = _prelude.pop(during or "", None), stage
    root = begin(since=failed[0] if failed else None)
    if during and failed:
        past_task(root, during, failed[0], failed[1], None, None, _described(error, "warmup"), **failed[2])
    if _root_pid == os.getpid():
        end(None, error)
        stage = "unknown" if stage_before == "warmup" else stage_before
    else:
        _note_error(error, "warmup")


def ready_since_loading(engine: str) -> None:
    """For an engine with no start of its own, which is first seen at its first request, maybe much later."""
    with _first_request:
        if span.MODEL_LOAD in _prelude and _root is None:
            loaded = _prelude[span.MODEL_LOAD][1]
            launch.record_lasting(StartupEnded(begin(engine).trace_id, engine, None, loaded))
            forget()
            serving()


def serving() -> None:
    """This process has done its part of start-up."""
    global stage
    stage = "serving"


def warm_again() -> None:
    """Warm-up work follows, outside the start-up trace."""
    global _root, stage
    _root, stage = None, "warmup"


def end(engine: str | None, error: BaseException | None) -> None:
    """The engine is ready for requests, or will never be."""
    _note_error(error, "warmup")
    if _root is not None:
        launch.record_lasting(StartupEnded(_root.trace_id, engine, describe_error(error, "warmup")))
    forget()
    serving()


def describe_error(error: BaseException | None, in_stage: str) -> tuple[str, str] | None:
    return None if error is None else _described(error, in_stage)


def message_of(error: BaseException) -> str:
    """What may be said of an error that is raised now."""
    return _described(error, stage)[1]


def _described(error: BaseException, in_stage: str) -> tuple[str, str]:
    """An error's type and message. The message is whole only while an engine starts, before any request."""
    is_before_requests = _root is not None and in_stage == "warmup" and _has_only_dummy_inputs
    describe = errors.whole_message if is_before_requests else errors.message_without_values
    return type(error).__name__, describe(error)


def forget() -> None:
    global _root, stage
    _root, stage = None, "unknown"
    os.environ.pop(IDS_VARIABLE, None)
    startup_errors.forget()


def parent() -> SpanIds | None:
    """The span that new work belongs under: the open task, the running step, or start-up."""
    here = place.here()
    if here.task is not None:
        return here.task.ids
    if here.engine is not None and here.step is not None:
        return ids.of_step(here.engine, here.step)
    return _root if stage == "warmup" else None


@contextmanager
def noting_waits(opened: Task) -> Iterator[None]:
    """During start-up, say on a span what its thread waited for."""
    waited: dict[tuple[str, str], float] = {}
    with startup_waits.sampled(waited) if _root is not None and stage == "warmup" else nullcontext():
        yield
    opened.attributes |= waits.as_attributes(waited)


@contextmanager
def task(name: str, engine: str | None, rank: int | None, **attributes: AttributeValue) -> Iterator[Task]:
    above = parent()
    opened = Task(name, ids.child_of(above), attributes, warming=True)
    launch.record(TaskBegan(*opened.ids, above.span_id if above else None, name, time.monotonic_ns(), engine, rank))
    try:
        with place.inside(opened, engine, rank), noting_waits(opened):
            yield opened
    finally:
        _note_error(opened.error, stage, rank)
        error, opened.error = describe_error(opened.error, stage), None
        launch.record(TaskEnded(opened.ids.span_id, time.monotonic_ns(), opened.attributes | _role, error))


def _process_start() -> int:
    try:
        with open("/proc/self/stat", "rb") as stat:
            ticks = int(stat.read().rpartition(b")")[2].split()[19])
        age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):  # not Linux
        return import_clock.LOADED
    return min(import_clock.LOADED, time.monotonic_ns() - age)


os.register_at_fork(after_in_child=_prelude.clear)
os.register_at_fork(after_in_child=_role.clear)
os.register_at_fork(after_in_child=startup_errors.forget)
