"""One continuous-batching step's batch, read with no Python loop over the requests that are decoding."""

from collections.abc import Collection
from itertools import compress
from operator import attrgetter
from typing import Any

_request_id = attrgetter("state.request_id")
_NO_TOKEN_YET = [-1]  # what a state has to process while its next token is on the device


def host_side(ios: Any) -> Any:
    """Asynchronous batching has two sets of inputs and outputs, which take turns."""
    return ios.io_pairs[ios.current_pair].host_io if hasattr(ios, "io_pairs") else ios


def prompt_tokens(state: Any) -> int:
    """A soft reset moves the output so far into the prompt."""
    return int(state._true_initial_tokens or len(state.initial_tokens))


def output_tokens(state: Any) -> int:
    return len(state.initial_tokens) + len(state.generated_tokens) - prompt_tokens(state)


def family(by_block_table: bool) -> str:
    return "decode" if by_block_table else "varlen"


def bucket(io: Any) -> tuple[int, int]:
    return io.num_q_tokens, io.max_kv_read


class Batch:
    """Read once the inputs are ready, when each state's `position_offset` already counts this step.

    A request that was decoding already gets one token from it, unless it leaves meanwhile. Only the others' outputs
    are measured.
    """

    __slots__ = ("bucket", "entries", "family", "in_doubt", "requests", "tokens")

    def __init__(self, processor: Any, has_odd_ids: bool) -> None:
        io = host_side(processor.inputs_and_outputs)
        self.entries: list[Any] = io.requests_in_batch  # the engine's FutureRequestState objects, in row order
        sampled = io.req_id_to_new_token_position  # in the same order
        ids = sampled if len(sampled) == len(self.entries) else map(_request_id, self.entries)
        self.requests: list[str] = [*(map(str, ids) if has_odd_ids else ids)]
        self.tokens: int = io.total_seqlen_q
        self.family = family(io.use_block_table)
        self.bucket = bucket(io) if processor.model_runner.pad_inputs else None
        self.in_doubt: dict[str, Any] = {}  # the entries of those that may get no token

    def doubt(self, requests: Collection[str]) -> None:
        for at in compress(range(len(self.requests)), map(requests.__contains__, self.requests)):
            self.in_doubt[self.requests[at]] = self.entries[at]

    def output_lengths(self) -> dict[str, int]:
        return {id: len(entry.state.generated_tokens) for id, entry in self.in_doubt.items()}

    def without_output(self, lengths_before: dict[str, int], has_failed: bool) -> list[str]:
        """The engine drops the tokens of requests that have left meanwhile. An update that fails may end anywhere."""
        silent = [
            id for id, length in lengths_before.items() if len(self.in_doubt[id].state.generated_tokens) == length
        ]
        for id, entry in zip(self.requests, self.entries, strict=True) if has_failed else ():
            if id not in lengths_before and entry.state.tokens_to_process == _NO_TOKEN_YET:
                silent.append(id)
        return silent
