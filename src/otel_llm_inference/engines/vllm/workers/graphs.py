"""A model runner's CUDA graphs, as buckets."""

from collections.abc import Iterable
from typing import Any

from otel_llm_inference.capture.worker import buckets
from otel_llm_inference.capture.worker.buckets import Bucket, Buckets
from otel_llm_inference.patching.hot import ById


class Graphs:
    """One runner's CUDA graphs. A full graph is for one number of requests. A piecewise one takes any."""

    __slots__ = ("_full", "_piecewise", "uses")

    def __init__(self) -> None:
        self._full = Buckets("full", ("batch", "tokens"))
        self._piecewise = Buckets("piecewise", ("tokens",))
        # For the extension: the family and label of each graph that has been used, by its mode's id and its sizes.
        self.uses: dict[tuple[int, int | None, int], tuple[str, str]] = {}

    def locate(self, is_full: bool, requests: int | None, tokens: int) -> tuple[Buckets, Bucket]:
        return (self._full, (requests or 0, tokens)) if is_full else (self._piecewise, (tokens,))

    def declare(self, mode: Any, sizes: Iterable[Any]) -> None:
        located = [self.locate(mode.name == "FULL", size.num_reqs, size.num_tokens) for size in sizes]
        if located:
            located[0][0].declare(bucket for _, bucket in located)

    def check_coverage(self, max_requests: int, max_tokens: int) -> None:
        """Long prefills run without a graph by design, so only the largest decode batch is checked."""
        if any(tokens >= max_tokens for (tokens,) in self._piecewise.warmed):
            return
        if not self._full.warmed:
            self._piecewise.check_coverage({"tokens": max_tokens})
        elif max(self._full.warmed)[0] < max_requests:
            self._full.check_coverage({"batch": max_requests})
        else:
            self._full.check_coverage({"tokens": max_tokens})

    def chosen(self, mode: Any, size: Any, tokens: int) -> None:
        if mode.name == "NONE":
            buckets.no_graph()
        else:
            family, bucket = self.locate(mode.name == "FULL", size.num_reqs, size.num_tokens)
            family.chosen(bucket, size.num_reqs, size.num_tokens - tokens)
            self.uses[id(mode), size.num_reqs, size.num_tokens] = family.family, family.label(bucket)


by_owner: ById[Graphs] = ById()  # by the newer runner's graph manager, or by the older runner


def graphs_of(owner: object) -> Graphs:
    return by_owner.get(id(owner)) or by_owner.attach(owner, Graphs())
