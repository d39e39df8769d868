"""Warm-up phases and the KV layout: spans of the start-up trace that are also logged."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from otel_llm_inference import launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.capture.place import Task
from otel_llm_inference.capture.worker import shapes
from otel_llm_inference.journal.events import EngineDescribed
from otel_llm_inference.log import logger
from otel_llm_inference.patching.hook import Call
from otel_llm_inference.schema import attr, span

_LOGGED = {"batch size": attr.BATCH_SIZE, "tokens": attr.BATCH_TOKENS, "bucket": attr.BUCKET_SHAPE}


class Layout(NamedTuple):
    """The size and shape of a KV cache."""

    blocks: int
    block_size: int | None
    groups: int
    bytes: int
    tensors: Sequence[str]
    source: str


def open_task() -> Task | None:
    """The warm-up span, or phase of it, that the caller is directly inside."""
    task = place.here().task
    return task if task is not None and task.name in (span.WARMUP, span.WARMUP_PHASE) else None


def note_batch(task: Task, size: int | None, tokens: int | None) -> None:
    """A phase that runs several batches keeps the one with the most tokens."""
    most = task.attributes.get(attr.BATCH_TOKENS)
    if task.name != span.WARMUP_PHASE or (isinstance(most, int) and (tokens or 0) < most):
        return
    for key, value in (attr.BATCH_SIZE, size), (attr.BATCH_TOKENS, tokens):
        if value is not None:
            task.attributes[key] = int(value)


@contextmanager
def phase(name: str, engine: str | None, rank: int | None) -> Iterator[Task]:
    start = time.monotonic()
    with startup.task(span.WARMUP_PHASE, engine, rank, **{attr.PHASE: name}) as task:
        yield task
        batch = [f", {label} {task.attributes[key]}" for label, key in _LOGGED.items() if key in task.attributes]
        outcome = "failed after" if task.error else "took"
        logger.info("warm-up phase %s%s: %s %.2f s", name, "".join(batch), outcome, time.monotonic() - start)


def around(call: Call, name: str, size: int | None, tokens: int | None) -> Iterator[None]:
    """Make the call a phase, if it is part of a warm-up."""
    if open_task() is not None:
        here = place.here()
        with phase(name, here.engine, here.rank) as task:
            note_batch(task, size, tokens)
            yield
            task.error = call.error


def note_layout(task: Task, layout: Layout) -> None:
    folded = shapes.fold(layout.tensors)
    task.attributes |= {attr.KV_BLOCKS: layout.blocks, attr.KV_GROUPS: layout.groups, attr.KV_BYTES: layout.bytes}
    if layout.block_size is not None:
        task.attributes[attr.KV_BLOCK_SIZE] = layout.block_size
    if folded:
        task.attributes |= {
            attr.KV_TENSORS: len(layout.tensors),
            attr.KV_LAYOUT: folded,
            attr.KV_LAYOUT_SOURCE: layout.source,
        }
    if engine := place.here().engine:
        known = {name: value for name, value in layout._asdict().items() if value is not None and name != "source"}
        launch.describe(EngineDescribed(engine, "layout", known | {"tensors": "; ".join(folded) or "unknown"}))
    logger.info(
        "KV cache: %d blocks of %s tokens, %.1f MiB, groups %d, tensors %d: %s",
        layout.blocks,
        layout.block_size or "no",
        layout.bytes / 2**20,
        layout.groups,
        len(layout.tensors),
        "; ".join(folded) or "shapes unknown",
    )
