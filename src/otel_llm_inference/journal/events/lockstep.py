"""Data-parallel ranks that step together, as those of a mixture-of-experts model do."""

from collections.abc import Sequence

from otel_llm_inference.journal.events.base import Event


class RanksSynced(Event, tag=74):
    """The ranks have told each other their batches for the next forward pass. One worker of each rank records this."""

    engine: str
    number: int  # of this rank's step, or 0 if it has no requests to run and joins in with a dummy batch
    entered: int  # when it began to wait for the others
    tokens: Sequence[int]  # by data-parallel rank
    decode_tokens: Sequence[int] = ()  # how many of those are not a prefill's, if the ranks say
    is_padded: bool = False  # `tokens` has only the size that all were padded to
