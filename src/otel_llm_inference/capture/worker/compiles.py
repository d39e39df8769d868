"""A compilation of any kind: its events and its log line."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from weakref import WeakKeyDictionary

from otel_llm_inference import ids, launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.place import Place, Task
from otel_llm_inference.capture.worker import shapes
from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal.events import AttributeValue, CompileBegan, CompileEnded
from otel_llm_inference.log import logger, printable
from otel_llm_inference.patching import call_stack
from otel_llm_inference.schema import attr, span

# Where a compile belongs when it runs under no hook of an engine: the worker that this process made last.
home = Place()
MAX_PARTS = 200
MAX_REMEMBERED = 1024
_SHORTEST_PART_NS = 1_000_000
_warmed: WeakKeyDictionary[CodeType, dict[str, list[shapes.Shape]]] = WeakKeyDictionary()  # by kind
_missed: dict[str, dict[str, AttributeValue]] = {}  # by the kind of compile that is to follow


class Compile(Task):
    """The open span of one compilation."""

    def __init__(self, ids: SpanIds, kind: str, stage: str) -> None:
        super().__init__(span.COMPILE, ids, {}, warming=stage == "warmup")
        self.kind = kind
        self.stage = stage
        self.counted = True
        self.start = time.monotonic_ns()
        self.parts: list[tuple[str, int]] = []

    def turn_to(self, part: str) -> None:
        """From now on the time goes to this part. A part of under a millisecond joins its neighbour."""
        since = time.monotonic_ns() if self.parts else self.start
        if len(self.parts) > 1 and (since - self.parts[-1][1] < _SHORTEST_PART_NS or len(self.parts) >= MAX_PARTS):
            since = self.parts.pop()[1]
        if not self.parts or self.parts[-1][0] != part:
            self.parts.append((part, since))

    def compare_with_warmed(self, code: CodeType, shape: shapes.Shape) -> None:
        warmed = _warmed.setdefault(code, {}).setdefault(self.kind, [])
        if self.stage != "warmup":
            self.attributes |= shapes.explain_miss(shape, warmed)
        if self.stage != "serving" and len(warmed) < MAX_REMEMBERED:
            warmed.append(shape)

    def note_cache(self, hit: bool) -> None:
        """One miss among several lookups makes the compile a miss."""
        if self.attributes.get(attr.COMPILE_CACHE) != "miss":
            self.attributes[attr.COMPILE_CACHE] = "hit" if hit else "miss"


def source_of(code: CodeType) -> dict[str, AttributeValue]:
    file = call_stack.short_path(code.co_filename)
    return {attr.FUNCTION: code.co_qualname, attr.FILE: file, attr.LINE: code.co_firstlineno}


def current() -> Compile | None:
    task = place.here().task
    return task if isinstance(task, Compile) else None


def missed_before(kind: str, why: dict[str, AttributeValue]) -> None:
    """An engine's own cache has missed, so the next compile of this kind is a miss, whatever torch's caches hold."""
    _missed[kind] = {**why, attr.COMPILE_CACHE: "miss"}


def _stage(here: Place) -> str:
    if here.task is not None and here.task.warming:
        return "warmup"
    return "serving" if here.step is not None and not here.is_plain else startup.stage


@contextmanager
def compiling(
    kind: str, known: dict[str, AttributeValue], asked_from: list[call_stack.Frame] | None = None
) -> Iterator[Compile]:
    """`known` is what can be said before the compile starts. The caller adds the rest as it learns it.

    `asked_from` is the stack that asked for the compile, if that was in another thread.
    """
    here, above = place.here(), startup.parent()
    engine, rank = (here.engine, here.rank) if here.engine is not None else (home.engine, home.rank)
    stage, stack = _stage(here), asked_from or call_stack.capture()
    compile = Compile(ids.child_of(above), kind, stage)
    compile.attributes |= _missed.pop(kind, {})
    known = {**known, **compile.attributes, attr.STACKTRACE: call_stack.as_traceback(stack)}
    if padded_size := sum(size or 0 for _, _, size, _ in here.buckets or ()):  # a step may make several calls
        known.setdefault(attr.PADDED_SIZE, padded_size)
    start = compile.start
    parent_id = above.span_id if above else None
    launch.record(CompileBegan(*compile.ids, parent_id, start, kind, stage, engine, rank, here.step, known))
    try:
        with place.inside(compile, engine, rank), startup.noting_waits(compile):
            yield compile
    finally:
        error, compile.error = describe_error(compile.error, stage), None
        compile.attributes.setdefault(attr.COMPILE_OUTCOME, "failed" if error else "compiled")
        launch.record(CompileEnded(compile.ids.span_id, compile.counted, compile.attributes, error, compile.parts))
        # An autotuner compiles dozens of configurations, and its own line stands for them.
        if compile.counted and getattr(here.task, "kind", None) != "triton_autotune":
            seconds = (time.monotonic_ns() - start) / 1e9
            _log(kind, stage, here.step, seconds, known | compile.attributes, stack)


def describe_error(error: BaseException | None, stage: str = "warmup") -> tuple[str, str] | None:
    """torch wraps a backend's error in its own, and puts pages of detail after the first line."""
    if error is None:
        return None
    inner = getattr(error, "inner_exception", None)
    cause = inner if isinstance(inner, BaseException) else error
    _, message = startup.describe_error(cause, stage) or ("", "")
    return type(error).__name__, message.partition("\n")[0]


def _log(
    kind: str,
    stage: str,
    step: int | None,
    seconds: float,
    attributes: dict[str, AttributeValue],
    stack: list[call_stack.Frame],
) -> None:
    when = {"warmup": " in warm-up", "serving": " after warm-up"}.get(stage, "")
    parts = [f"compile{when}{f', in step {step}' if step else ''}: {seconds:.2f} s", kind]
    outcome = attributes[attr.COMPILE_OUTCOME]
    if outcome == "failed" and attr.COMPILE_LIMIT in attributes:
        parts.append(f"recompile limit hit ({attributes[attr.COMPILE_LIMIT]}): the call raises")
    elif outcome != "compiled":
        parts.append("recompile limit hit: new shapes now run eagerly" if outcome == "limit" else f"outcome {outcome}")
    labels = {
        attr.FUNCTION: "function",
        attr.COMPILE_BACKEND: "backend",
        attr.COMPILE_CACHE: "cache",
        attr.CACHE_MISS_REASON: "miss reason",
        attr.CACHE_KEY: "key" if attr.CACHE_KEY_PARTS in attributes else "",
        attr.CACHE_KEY_PARTS: "key parts",
        attr.COMPILE_INPUTS: "inputs",
        attr.NEAREST: "nearest warmed" if stage == "serving" else "",
        attr.COMPILE_CHANGES if attr.COMPILE_CHANGES in attributes else attr.COMPILE_GUARD: "because",
    }
    for key, label in labels.items():
        if label and (value := attributes.get(key)):
            between = "; " if key == attr.COMPILE_CHANGES else ", "
            text = between.join(map(str, value)) if isinstance(value, list) else str(value).partition("\n")[0]
            parts.append(f"{label} {text}")
    parts.append(f"from {call_stack.as_chain(stack)}")
    is_at_limit = outcome == "limit" or attr.COMPILE_LIMIT in attributes
    level = logging.WARNING if stage == "serving" or is_at_limit else logging.INFO
    logger.log(level, "%s", printable("; ".join(parts)))
