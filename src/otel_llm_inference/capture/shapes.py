"""Tensor shapes as short text."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

MAX_SHAPES = 32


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
