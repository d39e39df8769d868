"""What a replay is given, and what it gives back. Times are in seconds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from otel_llm_inference.state.cost.curve import Curve


class Job(Struct, frozen=True, gc=False):
    """One recorded sequence."""

    arrival: float  # at the server
    prompt_tokens: int
    output_tokens: int
    priority: int = 0
    shares_with: int = -1  # the index of an earlier job whose prompt and output begin as this one's prompt does
    shared_tokens: int = 0  # for so many tokens. With no such job, these were cached before the first job arrived
    accepted_drafts: float = 0  # the mean for each of its decode steps
    to_engine: float = 0  # the server's own time: until the engine could have read it,
    to_first_token: float = 0  # from its first token until its client could have that,
    to_end: float = 0  # and the same for its last
    is_measured: bool = True  # otherwise it only adds load, as one that was aborted does
    stops_itself: bool = False  # it ended before its most tokens, which a scheduler cannot foresee
    max_tokens: int = 0  # the most that such a job asked for, if it set a limit. SGLang keeps room for them
    ignores_eos: bool = False  # so SGLang knows its length


class Limits(Struct, frozen=True):
    """The settings of one scheduler."""

    engine: str  # vllm or sglang
    slots: int
    budget: int  # tokens in a step
    blocks: int  # that requests can hold
    block_size: int
    chunk: int = 0  # the most tokens of one prompt in a step, if there is such a limit
    splits_prompts: bool = True
    caches_prefixes: bool = True
    has_priorities: bool = False
    is_async: bool = True  # the next step is scheduled while the last one runs
    draft_tokens: int = 0
    graphs: Sequence[int] = ()  # the token counts that steps are padded to, rising. A larger step runs eagerly
    spare_blocks: int = 0  # that an admission must leave free, unless nothing runs
    reserves_prompts: bool = True  # an admission needs blocks for the whole prompt, and not only for its first chunk
    looks_ahead: bool = True  # the drafter needs blocks for its drafts, as a model does and n-grams do not
    conservativeness: float = 1  # SGLang's `schedule_conservativeness`
    prefill_graphs: Sequence[int] | None = None  # where steps with a prefill have other graphs than those, as in SGLang


class Slowdown(NamedTuple):
    """A stretch in which the engine lost time that its work does not explain."""

    start: float
    end: float
    lost: float
    is_pause: bool = False  # it would have lost as much with any other batch, as in a compile


class PaceChange(NamedTuple):
    """A moment at which the engine paused, or from which its steps took another multiple of their usual time."""

    time: float
    factor: float | None = None  # None leaves it as it was
    pause: float = 0
    progress: float | None = None  # about the share of the jobs' work that was done by then, once a replay has met it


class Scenario(Struct, frozen=True):
    """All that a replay needs."""

    jobs: Sequence[Job]  # in the order of arrival
    limits: Limits
    cost: Curve  # in nanoseconds
    pace: Sequence[PaceChange] = ()  # in the order of time


class Replayed(Struct):
    """What happened in a replay. The first two lists follow the jobs, and include the server's own time."""

    first_token: list[float]
    end: list[float]
    gaps: list[tuple[float, int]]  # the time between two outputs of a measured job, and how many times it was that
    steps: int
    busy: float  # the steps' time
    preemptions: int
    cached_tokens: int
    waited: Mapping[str, float]  # jobs' time in the queue, by batch_slots, token_budget or kv_blocks
    # The steps' time, by how many times the most that the cost model has seen their work was, rounded up to a power of
    # two. Tokens, rows, context and pairs count, and 1 is within what it has seen.
    reach: Mapping[int, float]
    most_running: int
    most_blocks: int
    doubt: float = 0  # how far `busy` could be off, since no recorded step had as much work as some of these
    pace: Sequence[PaceChange] = ()  # the scenario's changes that it met, each with its progress
