"""The start-up trace, which all of an engine's processes share, and this process's stage."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from otel_llm_inference import ids, launch
from otel_llm_inference.capture import place
from otel_llm_inference.capture.place import Task
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import AttributeValue, StartupBegan, StartupEnded, TaskBegan, TaskEnded
from otel_llm_inference.patching import errors, import_clock, patcher
from otel_llm_inference.schema import attr, span

IDS_VARIABLE = "_OTEL_LLM_INFERENCE_STARTUP"

stage = "unknown"
_role: dict[str, AttributeValue] = {}
_root: SpanIds | None = None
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
    start = time.monotonic_ns()
    yield
    _prelude[name] = start, time.monotonic_ns(), {}


def _note_imports() -> None:
    if imports := import_clock.stop():
        times = {attr.IMPORTS_CPU_SECONDS: imports.on_cpu, attr.IMPORTS_CPU_WAIT_SECONDS: imports.waiting_for_cpu}
        known: dict[str, AttributeValue] = {key: each / 1e9 for key, each in times.items() if each is not None}
        if imports.without_bytecode is not None:
            known[attr.IMPORTS_WITHOUT_BYTECODE] = round(imports.without_bytecode, 2)
        _prelude[span.IMPORTS] = imports.start, imports.end, known


def inherited() -> SpanIds | None:
    return SpanIds(*map(int, os.environ[IDS_VARIABLE].split())) if IDS_VARIABLE in os.environ else None


def begin(engine: str | None = None, has_only_dummy_inputs: bool = True) -> SpanIds:
    """Say that an engine is starting, in this process or in the parent that started it.

    The engines that we hook warm up on made-up inputs. A program that uses the API may warm up on real prompts.
    """
    global _root, _has_only_dummy_inputs, _first_of_process, stage
    _has_only_dummy_inputs = has_only_dummy_inputs
    _note_imports()
    _root = _root or inherited()
    if _root is None:
        _root = ids.new_trace()
        starts = [time.monotonic_ns(), *(start for start, _, _ in _prelude.values())]
        if _first_of_process:
            starts.append(_process_start())
        launch.record_lasting(StartupBegan(*_root, min(starts)))
        os.environ[IDS_VARIABLE] = f"{_root.trace_id} {_root.span_id}"
    _first_of_process, stage = False, "warmup"
    while _prelude:
        name, (start, end, known) = _prelude.popitem()
        past_task(_root, name, start, end, engine, None, **known)
    patcher.report_moved_modules()
    return _root


def past_task(
    above: SpanIds, name: str, start: int, end: int, engine: str | None, rank: int | None, **attributes: AttributeValue
) -> None:
    done = ids.child_of(above)
    launch.record(TaskBegan(*done, above.span_id, name, start, engine, rank))
    launch.record(TaskEnded(done.span_id, end, attributes | _role, None))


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
    if _root is not None:
        launch.record_lasting(StartupEnded(_root.trace_id, engine, describe_error(error, "warmup")))
    forget()
    serving()


def describe_error(error: BaseException | None, in_stage: str) -> tuple[str, str] | None:
    """An error's type and message. The message is whole only while an engine starts, before any request."""
    if error is None:
        return None
    is_before_requests = _root is not None and in_stage == "warmup" and _has_only_dummy_inputs
    describe = errors.whole_message if is_before_requests else errors.message_without_values
    return type(error).__name__, describe(error)


def forget() -> None:
    global _root, stage
    _root, stage = None, "unknown"
    os.environ.pop(IDS_VARIABLE, None)


def parent() -> SpanIds | None:
    """The span that new work belongs under: the open task, the running step, or start-up."""
    here = place.here()
    if here.task is not None:
        return here.task.ids
    if here.engine is not None and here.step is not None:
        return ids.of_step(here.engine, here.step)
    return _root if stage == "warmup" else None


@contextmanager
def task(name: str, engine: str | None, rank: int | None, **attributes: AttributeValue) -> Iterator[Task]:
    above = parent()
    opened = Task(name, ids.child_of(above), attributes, warming=True)
    launch.record(TaskBegan(*opened.ids, above.span_id if above else None, name, time.monotonic_ns(), engine, rank))
    try:
        with place.inside(opened, engine, rank):
            yield opened
    finally:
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
