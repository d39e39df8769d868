"""The fixed shapes that a worker pads its batches to: those declared, those warmed and those used."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from otel_llm_inference import launch
from otel_llm_inference.capture import place
from otel_llm_inference.capture.place import Task
from otel_llm_inference.capture.worker import compiles, shapes, warmup
from otel_llm_inference.journal.events import AttributeValue, BucketsDeclared, BucketWarmed, WarmupLeftGap
from otel_llm_inference.log import logger
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.schema import attr

Bucket = tuple[int, ...]


class Buckets:
    """One family of one worker's buckets, such as those for decoding. Call it under that worker's hooks."""

    def __init__(self, family: str, dimensions: Sequence[str]) -> None:
        self.family = family
        self.warmed: set[Bucket] = set()
        self._dimensions = dimensions
        self._labels: dict[Bucket, str] = {}
        self._warming: Bucket = ()

    def label(self, bucket: Bucket) -> str:
        if bucket not in self._labels:
            self._labels[bucket] = " ".join(f"{name}={size}" for name, size in self._sizes(bucket).items())
        return self._labels[bucket]

    def _sizes(self, bucket: Bucket) -> dict[str, int]:
        return dict(zip(self._dimensions, map(int, bucket), strict=True))

    def declare(self, buckets: Iterable[Bucket]) -> None:
        if engine := place.here().engine:
            launch.record(BucketsDeclared(engine, self.family, list(map(self.label, buckets))))

    def note_warmed(self, bucket: Bucket, nanoseconds: int) -> None:
        self.warmed.add(bucket)
        if engine := (here := place.here()).engine:
            launch.record(BucketWarmed(engine, here.rank, self.family, self.label(bucket), nanoseconds))

    @contextmanager
    def warming(self, bucket: Bucket, phase: str, size: int | None, tokens: int | None) -> Iterator[Task]:
        """A warm-up phase for one bucket. Set the task's `error` if it fails."""
        here, start = place.here(), time.monotonic_ns()
        with warmup.phase(phase, here.engine, here.rank) as task:
            self._warming = bucket
            warmup.note_batch(task, size, tokens)
            yield task
            task.attributes |= {attr.BUCKET_FAMILY: self.family, attr.BUCKET_SHAPE: self.label(self._warming)}
            if task.error is None:
                self.note_warmed(self._warming, time.monotonic_ns() - start)

    def capturing(self, bucket: Bucket, call: Call, is_draft: bool) -> Around:
        """For a call that captures one CUDA graph. No step runs in a draft model's buckets."""
        backend = f"draft {self.family}" if is_draft else self.family
        known: dict[str, AttributeValue] = {attr.COMPILE_BACKEND: backend, attr.COMPILE_INPUTS: [self.label(bucket)]}
        with compiles.compiling("cuda_graph", known) as compile:
            yield
            compile.error = call.error
            if call.error is None and not is_draft:
                self.note_warmed(bucket, time.monotonic_ns() - compile.start)

    def warming_instead(self, bucket: Bucket) -> None:
        """The open phase ran this shape. A runner may cap or round the one that it set out to warm."""
        self._warming = bucket

    def chosen(self, bucket: Bucket, padded_size: int | None, padding_tokens: int) -> None:
        """The running step makes a forward call in this bucket. Outside a step this does nothing."""
        if (used := place.here().buckets) is not None:
            used.append((self.family, self.label(bucket), padded_size, padding_tokens))

    def explain(self, bucket: Bucket) -> dict[str, AttributeValue]:
        """Attributes for the compile of a bucket that was not warmed."""
        new, *warmed = [shapes.Shape(self._sizes(each), [self.label(each)]) for each in (bucket, *sorted(self.warmed))]
        return {attr.COMPILE_INPUTS: new.text, **shapes.explain_miss(new, warmed)}

    def check_coverage(self, limits: Mapping[str, int]) -> None:
        """At the end of warm-up: `limits` gives the most that the scheduler may send, by dimension.

        Stock engines leave a gap on purpose, so it is the reporter that warns, once traffic comes near one.
        """
        for name, limit in limits.items() if self.warmed else ():
            largest = max(self._sizes(bucket)[name] for bucket in self.warmed)
            if largest < limit:
                gap = WarmupLeftGap(place.here().engine or "", self.family, name, largest, int(limit))
                logger.info("warm-up leaves a gap: %s", gap.in_words)
                if gap.engine:
                    launch.record_lasting(gap)
                if task := warmup.open_task():
                    known = task.attributes.get(attr.WARMUP_GAPS)
                    task.attributes[attr.WARMUP_GAPS] = [*(known if isinstance(known, list) else ()), gap.in_words]


def no_graph() -> None:
    """The running step fits no captured graph, and runs eagerly."""
    if (used := place.here().buckets) is not None:
        used.append(("", None, None, 0))
