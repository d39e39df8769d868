"""Why a hybrid or sliding-window model missed blocks that it had computed.

Such a model can end a hit only at a checkpoint: a position for which its cache has a Mamba state, or the window of
tokens before it. Engines keep one where a prompt ends, and where they have seen prompts fork.
"""

from array import array
from collections import OrderedDict

from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.prefixes.misses import EVICTED, NOT_KEPT, OTHER, Stretch

MAX_CHECKPOINTS = 1 << 15


class Checkpoints:
    """The blocks after which an engine has made a checkpoint."""

    def __init__(self, described: events.PrefixCacheDescribed, kind: str) -> None:
        self._size, self._interval = described.block_tokens, described.checkpoint_tokens // described.block_tokens
        self._kind, self._has_full_attention = kind, described.has_full_attention
        self._digests: OrderedDict[int, None] = OrderedDict()

    def admitted(self, digests: "array[int]", prompt_tokens: int, matched_tokens: int | None) -> None:
        for tokens in prompt_tokens - 1, prompt_tokens, matched_tokens or 0:
            self._add(digests, tokens)

    def left(self, digests: "array[int]", computed_tokens: int) -> None:
        if self._kind == "state":  # the last state of its output
            self._add(digests, computed_tokens)

    def causes(
        self, digests: "array[int]", hit: int, seen: int, matched_tokens: int | None, has_been_full: bool
    ) -> list[Stretch]:
        """For the blocks from the last that it hit to the last that has been seen."""
        matched = seen if matched_tokens is None or not self._has_full_attention else matched_tokens // self._size
        if not has_been_full:
            return [(matched, NOT_KEPT[self._kind]), (seen, OTHER)]
        made = (at for at in range(seen, hit, -1) if self._was_made(digests, at))
        # Where the layers of full attention did not find a block either, it has been evicted.
        return [(next(made, hit), EVICTED), (matched, NOT_KEPT[self._kind]), (seen, EVICTED)]

    def _was_made(self, digests: "array[int]", blocks: int) -> bool:
        return digests[blocks - 1] in self._digests or (self._interval > 0 and blocks % self._interval == 0)

    def _add(self, digests: "array[int]", tokens: int) -> None:
        if 0 < (blocks := tokens // self._size) <= len(digests):
            self._digests[digests[blocks - 1]] = None
            self._digests.move_to_end(digests[blocks - 1])
            if len(self._digests) > MAX_CHECKPOINTS:
                self._digests.popitem(last=False)
