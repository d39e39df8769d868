"""Tensor shapes: how they are written, and how one that had to be compiled differs from those compiled before it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.schema import attr

MAX_SHAPES = 32
MAX_SIZES = 64


def describe(shape: Iterable[Any], dtype: object) -> str:
    sizes = [str(hinted(size)) for size in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''}) {str(dtype).removeprefix('torch.')}"


def hinted(size: Any) -> Any:
    # A symbolic size is read from its hint: int() would add a guard, and so cause recompiles.
    hint = getattr(getattr(size, "node", None), "hint", None)
    return size if hint is None else hint


def fold(shapes: Iterable[str]) -> list[str]:
    """`["(1, 128) int64", "16 x (2, 64) bfloat16"]`, in order of first appearance."""
    counts = list(Counter(shapes).items())
    folded = [shape if count == 1 else f"{count} x {shape}" for shape, count in counts[:MAX_SHAPES]]
    if rest := sum(count for _, count in counts[MAX_SHAPES:]):
        folded.append(f"and {rest} more")
    return folded


class Shape(NamedTuple):
    """The input sizes for which something was compiled."""

    sizes: Mapping[str, int]  # by the dimension's name
    text: Sequence[str]
    dynamic: frozenset[str] = frozenset()  # compiled for any size, so never the cause of a later miss


def distance(new: Shape, old: Shape) -> tuple[int, int, float]:
    shared = (new.sizes.keys() & old.sizes.keys()) - old.dynamic
    gaps = [abs(math.log((new.sizes[name] + 1) / (old.sizes[name] + 1))) for name in shared]
    return len(new.sizes.keys() ^ old.sizes.keys()), sum(map(bool, gaps)), sum(gaps)


def explain_miss(new: Shape, warmed: Sequence[Shape], nearest: Shape | None = None) -> dict[str, AttributeValue]:
    if not warmed:
        return {}
    nearest = nearest or min(warmed, key=lambda old: distance(new, old))
    differing = {
        name: {old.sizes[name] for old in warmed if name in old.sizes}
        for name, size in new.sizes.items()
        if nearest.sizes.get(name, size) != size and name not in nearest.dynamic
    }
    if not differing:
        return {attr.NEAREST: list(nearest.text)}
    # The most telling dimension is one beyond all that were warmed, then one at a size that never was.
    name = max(differing, key=lambda it: (new.sizes[it] > max(differing[it]), new.sizes[it] not in differing[it]))
    size, sizes = new.sizes[name], differing[name]
    return {
        attr.NEAREST: list(nearest.text),
        attr.MISS_DIMENSION: name,
        attr.MISS_SIZE: size,
        attr.MISS_WARMED_SIZES: sorted(sorted(sizes, key=lambda each: abs(each - size))[:MAX_SIZES]),
        attr.MISS_BEYOND_LARGEST: size > max(sizes),
    }
