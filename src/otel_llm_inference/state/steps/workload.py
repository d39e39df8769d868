"""What a step was asked to compute."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from otel_llm_inference.journal import events

Extras = tuple[tuple[str, int], ...]
LOGPROBS, PENALTIES, STRUCTURED_OUTPUT = SAMPLING_OPTIONS = "logprobs", "penalties", "structured_output"
_OF_PREFILLS = "encoder_", "prompt_logprobs"


class Workload(Struct, gc=False):
    """All that is known to bear on one step's time."""

    prefill_tokens: int
    decode_tokens: int  # with draft tokens
    context: int  # tokens in the KV cache of the whole batch
    pairs: int  # of a prefill token and one that it attends to
    rows: int = 0  # requests in the batch
    prefill_rows: int = 0
    prefill_context: int = 0  # the part of the context that is those requests'
    extras: Extras = ()  # how much it has of each kind of work that most steps have none of
    padding: int = 0  # tokens
    graph: str = ""  # the shape that it was padded to, if its worker says
    is_eager: bool = False  # its worker has graphs, and none fits it

    @property
    def padded_tokens(self) -> int:
        return self.prefill_tokens + self.decode_tokens + self.padding or 1

    def ran_in(self, buckets: Sequence[events.BucketUse]) -> None:
        self.padding = max(0, sum([tokens for *_, tokens in buckets]))
        self.graph = " ".join([shape for _, shape, _, _ in buckets if shape])
        self.is_eager = not self.graph

    def without_prefills(self) -> "Workload":
        """The step that its decoding requests would have had to themselves."""
        extras = tuple([each for each in self.extras if not each[0].startswith(_OF_PREFILLS)])
        context, rows = self.context - self.prefill_context, self.rows - self.prefill_rows
        return Workload(0, self.decode_tokens, context, 0, rows, extras=extras)

    def without_options(self, options: Collection[str]) -> "Workload":
        return replace(self, extras=tuple([each for each in self.extras if option_of(each[0]) not in options]))


def option_of(extra: str) -> str:
    return extra.partition(".")[0]


def of_option(option: str, rows: int, batch: int) -> Extras:
    """A kernel for it may run once, for the rows that ask for it, or for the whole batch."""
    return (option, rows), (f"{option}.steps", 1), (f"{option}.batch", batch)


def of_encoder(inputs: Iterable[int]) -> Extras:
    """Each input's tokens attend to one another."""
    sizes = [max(1, each) for each in inputs]
    pairs = sum(each * each for each in sizes)
    return (("encoder_inputs", len(sizes)), ("encoder_tokens", sum(sizes)), ("encoder_pairs", pairs)) if sizes else ()


def options_in(sampling: events.SamplingDescribed | None) -> list[str]:
    asked = (sampling.logprobs is not None, sampling.has_penalties, sampling.is_structured) if sampling else ()
    return [option for option, is_asked in zip(SAMPLING_OPTIONS, asked, strict=False) if is_asked]
