"""One step's batch, read with no Python loop over the requests that are decoding."""

from functools import partial
from itertools import compress
from operator import attrgetter, not_, sub
from typing import Any

_group, _request_id, _sequences = attrgetter("seq_group"), attrgetter("request_id"), attrgetter("seqs")
_is_prompt, _block_tables = attrgetter("is_prompt"), attrgetter("block_tables")
_outputs_of_each = partial(map, attrgetter("data._output_token_ids"))
_length_of_each = partial(map, len)


def computed_tokens(group: Any) -> int:
    return int(max(sequence.data.get_num_computed_tokens() for sequence in group.seqs))


class Batch:
    """The requests that one step runs."""

    def __init__(self, metadata: list[Any], outputs: Any, block_size: int) -> None:
        self.metadata = metadata
        self._block_size = block_size
        # Taken at once: the scheduler reuses the objects that carry them.
        self._groups = list(map(_group, outputs.scheduled_seq_groups))
        self.requests: list[str] = list(map(_request_id, self._groups))
        self._lengths = self._output_lengths()
        prefills = list(compress(range(len(metadata)), map(_is_prompt, metadata))) if outputs.num_prefill_groups else []
        self.prefills = {self.requests[at]: self._prefill_tokens(at) for at in prefills}
        self.prefill_tokens = sum(self.prefills.values())
        decoding = sum(map(len, map(_block_tables, metadata))) - len(prefills)
        # Lookahead slots are for speculative tokens, or for the further passes of multi-step scheduling.
        self.decode_tokens: int = decoding * (1 + outputs.num_lookahead_slots)

    def known_tokens(self, at: int) -> int:
        """Tokens that this request need not compute. The last is computed even if it is cached."""
        group, metadata = self._groups[at], self.metadata[at]
        if not metadata.is_prompt:
            return computed_tokens(group)
        cached = len(metadata.computed_block_nums or ()) * self._block_size
        return int(max(computed_tokens(group), min(cached, group.seqs[0].get_len() - 1)))

    def prompt_tokens(self, at: int) -> int:
        return int(self._groups[at].seqs[0].get_prompt_len())

    def _prefill_tokens(self, at: int) -> int:
        end = computed_tokens(self._groups[at]) + self.metadata[at].token_chunk_size
        return int(max(1, end - self.known_tokens(at)))

    def _output_lengths(self) -> list[int]:
        return list(map(sum, map(_length_of_each, map(_outputs_of_each, map(_sequences, self._groups)))))

    def outcome(self) -> tuple[int, list[str]]:
        """The tokens in all, and who got none. The sampler's output also has some that the engine drops."""
        gains = list(map(sub, self._output_lengths(), self._lengths))
        return sum(gains), list(compress(self.requests, map(not_, gains)))
