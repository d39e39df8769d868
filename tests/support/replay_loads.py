"""Seeded loads for a replay, and a record of steps that a real scheduler and its model can both fill."""

from math import ceil, isclose
from random import Random

from msgspec.structs import replace

from otel_llm_inference.state.cost.curve import Curve, terms_of
from otel_llm_inference.state.steps.workload import Workload
from otel_llm_inference.tuning.device import Device
from otel_llm_inference.tuning.inputs import Job

PRICES = {"rows": 31e3, "has_prefill": 7e5, "pairs": 130, "prefill_context": 410, "draft_tokens": 17e3}
# With drafts the cost model, like the replay, knows only the mean growth of the context.
WITHOUT_CONTEXT = Curve([1, 16, 256], [5e6, 6e6, 31e6], PRICES, {})
COST = Curve([1, 16, 256], [5e6, 6e6, 31e6], PRICES | {"context": 2300, "context_beside_prefill": 510}, {})


def load(seed, longest, drafts=0, count=24, sharing=0.6, longest_output=None, last_token=None):
    """Jobs, and each one's prompt and output as tokens. A prompt may begin as an earlier prompt and output do."""
    random, jobs, tokens, now = Random(seed), [], [], 0
    rate = random.choice([8, 30, 300])
    for index in range(count):
        now += random.expovariate(rate)
        other, start = -1, []
        if jobs and random.random() < sharing:
            other = random.randrange(index)
            start = tokens[other][: min(random.randint(1, 2 * len(tokens[other])), longest // 2)]
        prompt = max(1, len(start) + random.choice([0, *[random.randint(1, longest // 4)] * 5]))
        output = random.choice([1, 2, *[random.randint(3, longest_output or longest // 4)] * 6])
        tokens.append(start + [10 + index] * (prompt + output - len(start)))
        accepted = random.randint(0, 4 * drafts) / 4
        shape = prompt, output, random.randint(0, 2), other, len(start), accepted
        jobs.append(Job(now, *shape, stops_itself=random.random() < 0.5))
        if last_token and jobs[-1].stops_itself:
            tokens[-1][-1] = last_token
    return jobs, tokens


def for_sglang(jobs, seed):
    """The jobs with what SGLang goes by when it guesses their lengths."""
    random = Random(f"guesses {seed}")
    ignoring = random.choice([0, 0.5, 1])
    return [
        replace(job, max_tokens=random.choice([0, *[job.output_tokens + random.randint(1, 20)] * 5]))
        if job.stops_itself
        else replace(job, ignores_eos=random.random() < ignoring)
        for job in jobs
    ]


def work_of(prefills, decodes, drafts=0):
    """`prefills` has each chunk's tokens and those before it, and `decodes` each context with its new token."""
    tokens, context = sum(new for new, _ in prefills), sum(new + before for new, before in prefills)
    pairs = sum(new * (before + new // 2) for new, before in prefills)
    extras = (("draft_tokens", drafts),) if drafts else ()
    rows = len(prefills) + len(decodes), len(prefills)
    return Workload(tokens, len(decodes) + drafts, context + sum(decodes), pairs, *rows, context, extras)


def seconds(cost, work):
    return cost.time(work.padded_tokens, terms_of(work)) / 1e9


def shape(work, has_context, growth=0):
    context = work.context + ceil(growth) if has_context else None
    return work.prefill_tokens, work.decode_tokens, work.rows, work.pairs, work.prefill_context, context


def assert_same_times(replayed, outputs):
    """`outputs` has the times of each job's outputs."""
    assert sum(count for _, count in replayed.gaps) == sum(len(times) - 1 for times in outputs)
    ours = [*replayed.first_token, *replayed.end, sum(gap * count for gap, count in replayed.gaps)]
    theirs = [times[at] for at in (0, -1) for times in outputs] + [sum(times[-1] - times[0] for times in outputs)]
    assert [pair for pair in zip(ours, theirs, strict=True) if not isclose(*pair)] == []


class NotingDevice(Device):
    """Notes each step, with those that the replay passes over in one go."""

    def __init__(self, cost):
        super().__init__(cost)
        self.shapes, self._has_context = [], "context" in cost.prices

    def run(self, now, work, most=1, growth=0, *rest):
        count = super().run(now, work, most, growth, *rest)
        self.shapes += [shape(work, self._has_context, growth * each) for each in range(count)]
        return count
