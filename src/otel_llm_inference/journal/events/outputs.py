"""What became of a step's drafts, and logits that were not numbers."""

from collections.abc import Mapping

from otel_llm_inference.journal.events.base import Event


class DraftsVerified(Event, tag=86):
    """A step's speculative tokens, as its engine counts them. This comes just before the step's completion."""

    engine: str
    drafted: int
    accepted: int


class LogitsCorrupted(Event, tag=87):
    """Requests whose logits have begun to hold NaNs. This comes just before the step's completion."""

    engine: str
    number: int
    nans: Mapping[str, int]  # how many, by request
