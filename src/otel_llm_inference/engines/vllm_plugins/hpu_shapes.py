"""What all of Gaudi's runners share: each new shape of a forward call makes the device compile a graph."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from otel_llm_inference.capture.worker import compiles, warmup
from otel_llm_inference.capture.worker.buckets import Bucket, Buckets
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.schema import attr, span

_DIMENSIONS = ("batch", "query", "blocks")
Tables = Sequence[Sequence[int]]


class Padding(NamedTuple):
    """The padding of one forward call."""

    size: int | None  # of the padded batch
    tokens: int
    # The block tables of the real rows and of the padding rows, from the host. Asked for on a miss alone.
    tables: Callable[[], tuple[Tables, Tables]] | None = None


class Shapes:
    """Holds no reference to its runner, which is the weak key that it is found by."""

    def __init__(self) -> None:
        self.prefill, self.decode = Buckets("prefill", _DIMENSIONS), Buckets("decode", _DIMENSIONS)
        self._seen: set[tuple[bool, Bucket]] = set()
        self._forward: ExitStack | None = None
        self._compile: Compile | None = None

    def _family(self, is_prompt: bool) -> Buckets:
        return self.prefill if is_prompt else self.decode

    def warming(self, call: Call, is_prompt: bool, bucket: Bucket) -> Around:
        """Runners also make up batches to profile memory, and to keep step with other ranks. Those are no bucket."""
        if (above := warmup.open_task()) is None:
            return
        family, size, tokens = self._family(is_prompt), bucket[0], bucket[0] * bucket[1]
        if above.name != span.WARMUP:
            warmup.note_batch(above, size, tokens)
            return
        with family.warming(bucket, family.family, size, tokens) as task:
            yield
            task.error = call.error

    def warmed_up(self, runner: Any, prompts: Iterable[Bucket], decodes: Iterable[Bucket], blocks: int) -> None:
        self.prefill.declare(prompts)
        self.decode.declare(decodes)
        self.decode.check_coverage({"batch": runner.max_num_seqs, "blocks": blocks})

    def forward(self, call: Call) -> Around:
        """The call in which the runner checks its shape and runs the model. A miss lasts until it returns."""
        with ExitStack() as self._forward:
            yield
            if self._compile is not None:
                self._compile.error = call.error
        self._forward = self._compile = None

    def check(self, call: Call, is_prompt: bool, bucket: Bucket, padding: Padding) -> Around:
        """Wrap `_check_config`, which remembers a shape, and logs that it "was not warmed-up"."""
        family, remembered = self._family(is_prompt), len(call.instance.seen_configs)
        yield
        # Some releases leave the number of blocks out of what they remember.
        is_new = len(call.instance.seen_configs) > remembered or (
            bool(family.warmed) and (is_prompt, bucket) not in self._seen
        )
        self._seen.add((is_prompt, bucket))
        if call["warmup_mode"]:
            family.warming_instead(bucket)
            return
        family.chosen(bucket, padding.size, padding.tokens)
        if is_new and self._forward is not None:
            known = {attr.COMPILE_BACKEND: "hpu", **family.explain(bucket), **_count_blocks(padding)}
            self._compile = self._forward.enter_context(compiles.compiling("vendor", known))


def _count_blocks(padding: Padding) -> dict[str, AttributeValue]:
    if padding.tables is None:
        return {}
    real, padded = (list(chain.from_iterable(tables)) for tables in padding.tables())
    return {
        attr.BLOCK_REFERENCES: len(real) + len(padded),
        attr.DISTINCT_BLOCKS: len({*real, *padded}),
        attr.PADDING_BLOCKS: len(padded),
    }


_shapes: WeakKeyDictionary[Any, Shapes] = WeakKeyDictionary()


def of(runner: Any) -> Shapes:
    return _shapes.get(runner) or _shapes.setdefault(runner, Shapes())


def forward(call: Call) -> Around:
    return of(call.instance).forward(call)


def max_blocks(runner: Any, pool: int) -> int:
    """How far a decode's block dimension can go, without prefix sharing."""
    if getattr(runner, "use_contiguous_pa", False):  # it reaches up to the highest block id
        return pool
    # No request is given block 0.
    return int(min(pool - 1, runner.max_num_seqs * -(-runner.max_model_len // runner.block_size)))
