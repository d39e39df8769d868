"""One continuous-batching step's batch, read with no Python loop over the requests that are decoding."""

from collections.abc import Collection, Iterator
from itertools import compress
from operator import attrgetter, not_, sub
from typing import Any

_request_id, _query_length = attrgetter("state.request_id"), attrgetter("query_length")
_generated = attrgetter("state.generated_tokens")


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
    """Read once the inputs are ready, when each state's `position_offset` already counts this step."""

    def __init__(self, processor: Any) -> None:
        io = host_side(processor.inputs_and_outputs)
        self.entries: list[Any] = io.requests_in_batch  # the engine's FutureRequestState objects, in row order
        self.requests: list[str] = list(map(str, map(_request_id, self.entries)))
        self.tokens: int = sum(map(_query_length, self.entries))
        self.family = family(io.use_block_table)
        self.bucket = bucket(io) if processor.model_runner.pad_inputs else None

    def among(self, requests: Collection[str]) -> Iterator[tuple[str, Any]]:
        if requests:
            chosen = list(map(requests.__contains__, self.requests))
            yield from zip(compress(self.requests, chosen), compress(self.entries, chosen), strict=True)

    def output_lengths(self) -> list[int]:
        return list(map(len, map(_generated, self.entries)))

    def outcome(self, lengths_before: list[int]) -> tuple[int, list[str]]:
        """How many got a token, and who did not. The engine drops those of requests that have left meanwhile."""
        gains = list(map(sub, self.output_lengths(), lengths_before))
        return sum(gains), list(compress(self.requests, map(not_, gains)))
