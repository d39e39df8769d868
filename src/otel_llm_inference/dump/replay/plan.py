"""What can be replayed of a dump, found out before any engine is started."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from otel_llm_inference import device_faults
from otel_llm_inference.dump import reader
from otel_llm_inference.dump.reader import Dump, End, Event, Failure, Gap, Output, Step
from otel_llm_inference.dump.state import Request

ENGINES = "vllm", "transformers"
_NOT_REPLAYED = {
    "multimodal": "images, audio or video",
    "lora": "LoRA adapters",
    "extra_args": "extra_args",
    "streaming_input": "later parts of streamed input",
}


class CannotReplay(Exception):
    """The error for a dump that cannot be replayed."""


@dataclass
class Stretch:
    """Events with no gap among them."""

    start: int
    workers_are_apart: bool
    has_drafts: bool = False
    events: int = 0
    steps: int = 0
    first_step: int = 0
    last_step: int = 0
    restated: int = 0
    failure: Failure | None = None
    unfinished: dict[int, set[str]] = field(default_factory=dict)  # steps with no output, and their live requests
    features: set[str] = field(default_factory=set)
    is_cut: bool = False
    in_flight_at_failure: list[int] = field(default_factory=list)
    batches: dict[int, list[str]] = field(default_factory=dict)  # of the last step with an output, and those after it

    def add(self, event: Event) -> None:
        self.events += 1
        match event:
            case Step():
                self.first_step = self.first_step if self.steps else event.number
                self.steps, self.last_step = self.steps + 1, event.number
                self.unfinished[event.number] = {row.request.id for row in event.rows}
                self.batches[event.number] = [row.request.id for row in event.rows]
            case Output():
                self.unfinished = {number: ids for number, ids in self.unfinished.items() if number > event.number}
                if self.failure is None:
                    self.batches = {number: ids for number, ids in self.batches.items() if number >= event.number}
            case End():
                for ids in self.unfinished.values():
                    ids.discard(event.request)
            case Request():
                self.restated += event.is_restated
                self.features.update(event.extras, ["prompt_embeds"] * (event.prompt is None))
            case Failure() if self.failure is None:
                self.failure, self.in_flight_at_failure = event, self.suspects

    @property
    def suspects(self) -> list[int]:
        """The steps that were in flight when the engine failed, or when its dump stopped."""
        if self.failure is not None:
            return self.in_flight_at_failure or [self.failure.step]
        return [] if self.is_cut else [number for number, ids in self.unfinished.items() if ids]

    @property
    def device_fault(self) -> str:
        return device_faults.named_in(self.failure.message) if self.failure else ""

    @property
    def on_device(self) -> list[int]:
        """The suspects of a device fault, the likeliest first. A step's draft model runs after its output is sent."""
        before = min(self.suspects) - 1
        return [*self.suspects, *[before] * (self.has_drafts and before in self.batches)]

    @property
    def fatal_step(self) -> int | None:
        if not self.suspects:
            return None
        return fatal_step_among(self.suspects, self.workers_are_apart, bool(self.device_fault))


@dataclass
class Plan:
    """The part of a dump that will be replayed, with remarks for the user."""

    dump: Dump
    stretch: Stretch
    remarks: list[str]


def events_of(dump: Dump, start: int, count: int) -> Iterator[Event]:
    return islice(dump.events(), start, start + count)


def make(path: Path) -> Plan:
    """Choose the last stretch that has steps: the end of a dump is what matters most."""
    dump = reader.find(path)
    if dump.header["engine"] not in ENGINES:
        raise CannotReplay(
            f"a dump of {dump.header['engine'][:100]} cannot be replayed, only one of {' or '.join(ENGINES)}. "
            "--print-steps shows it"
        )
    are_apart = workers_are_apart(dump.header["settings"])
    has_drafts = "speculative_config" in dump.header["settings"]
    chosen, current, gaps, steps = None, Stretch(0, are_apart, has_drafts), [], 0
    for index, event in enumerate(dump.events()):
        if isinstance(event, Gap):
            gaps.append(event.description)
            current.is_cut, current = True, Stretch(index + 1, are_apart, has_drafts)
        else:
            current.add(event)
            steps += isinstance(event, Step)
            chosen = current if current.steps else chosen
    if chosen is None:
        raise CannotReplay(f"{path} has no step to replay" + (f": {gaps[0]}" if gaps else ""))
    if refused := chosen.features & {"pooling", "prompt_embeds"}:
        raise CannotReplay(f"requests with {min(refused)} cannot be replayed. --print-steps shows them")
    return Plan(dump, chosen, [*dump.remarks, *_remarks(chosen, gaps, steps)])


def _remarks(stretch: Stretch, gaps: list[str], steps: int) -> Iterator[str]:
    if gaps:
        count = "a gap" if len(gaps) == 1 else f"{len(gaps)} gaps; at the last"
        yield f"The dump has {count}: {gaps[-1]}. Its last unbroken {stretch.steps} of {steps} steps are replayed."
    if stretch.restated:
        yield (
            f"The replay starts at step {stretch.first_step}, without the steps before it. The {stretch.restated} "
            "requests that were live are caught up first. Block ids, the prefix cache and random state are not "
            "as they were, so batches may differ."
        )
    if missing := [what for feature, what in _NOT_REPLAYED.items() if feature in stretch.features]:
        yield f"Requests are replayed without their {'; '.join(missing)}."


def workers_are_apart(settings: Mapping[str, Any]) -> bool:
    """Whether the workers are in other processes than the scheduler."""
    return settings.get("distributed_executor_backend") not in (None, "uni", "external_launcher")


def fatal_step_among(in_flight: Sequence[int], are_workers_apart: bool, is_device_fault: bool) -> int:
    """Which step an engine failed in, judged from its scheduler's side alone.

    A worker in the scheduler's process is given each step as it is scheduled. Others take theirs from a queue,
    and so does the device.
    """
    return min(in_flight) if are_workers_apart or is_device_fault else max(in_flight)
