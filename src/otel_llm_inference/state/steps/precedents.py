"""What an engine's steps have got through so far, with which a fatal step is compared."""

from otel_llm_inference.state.steps.step import Step


class Precedents:
    """The kinds and sizes of work in the steps that were seen to complete."""

    def __init__(self) -> None:
        self.steps = self.most_tokens = self.most_requests = 0
        self.extras: set[str] = set()  # by their names in a workload

    def add(self, step: Step) -> None:
        work = step.workload
        self.steps += 1
        if (tokens := work.prefill_tokens + work.decode_tokens) > self.most_tokens:
            self.most_tokens = tokens
        if work.rows > self.most_requests:
            self.most_requests = work.rows
        for name, _ in work.extras:
            self.extras.add(name)
