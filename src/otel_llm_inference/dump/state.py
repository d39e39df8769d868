"""What the records so far say of the live requests. The writer restates it, and the reader fills steps from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from otel_llm_inference.dump.format import BadRecord, Record


@dataclass(eq=False)
class Request:
    """A live request, as the records so far describe it."""

    id: str
    trace_id: str | None
    prompt: list[int] | None  # none if the prompt came as embeddings
    sampling: dict[str, Any]
    extras: dict[str, Any]
    is_restated: bool  # it arrived before the records that were read
    output_on_arrival: int
    output: list[int] = field(default_factory=list)
    blocks: list[list[int]] = field(default_factory=list)  # replaced and never changed, so steps may keep it
    has_ended: bool = False

    def tokens(self, start: int, end: int) -> list[int | None]:
        """None stands for a token that the host never saw."""
        known: list[int | None] = []
        if self.prompt is not None:
            size = len(self.prompt)
            known += self.prompt[start:end] + self.output[max(0, start - size) : max(0, end - size)]
        return known + [None] * (end - start - len(known))


class State:
    """The live requests of one engine."""

    def __init__(self) -> None:
        self.live: dict[str, Request] = {}

    def apply(self, record: Record) -> None:
        match record["type"]:
            case "request":
                self._request(record)
            case "step":
                self._step(record)
            case "output":
                if len(record["requests"]) != len(record["tokens"]):
                    raise BadRecord("the output's columns differ in length")
                for id, tokens in zip(record["requests"], record["tokens"], strict=True):
                    if id in self.live:
                        self.live[id].output += tokens
            case "end":
                if ended := self.live.pop(record["id"], None):
                    ended.has_ended = True
            case "gap":
                self.live = {}

    def restatement(self) -> Iterator[Record]:
        for request in self.live.values():
            fields = "id", "trace_id", "prompt", "sampling", "extras", "output", "blocks"
            yield {"type": "request", "restated": True} | {name: getattr(request, name) for name in fields}

    def _request(self, record: Record) -> None:
        id, is_restated = record["id"], bool(record.get("restated"))
        if not (is_restated and id in self.live):
            extras, done = record.get("extras") or {}, len(record.get("output") or ())
            self.live[id] = Request(id, record.get("trace_id"), None, record["sampling"], extras, is_restated, done)
        request = self.live[id]
        request.prompt, request.output = record.get("prompt"), list(record.get("output") or ())
        request.blocks = list(record.get("blocks") or ())

    def _step(self, record: Record) -> None:
        ids, replaced, grown = record["requests"], record.get("blocks") or {}, record.get("new_blocks") or {}
        if not len(ids) == len(record["prefix_lengths"]) == len(record["input_lengths"]):
            raise BadRecord("the step's columns differ in length")
        if unknown := {*ids, *replaced, *grown}.difference(self.live):
            raise BadRecord(f"the step has the request {min(unknown)[:100]!r}, which has no record")
        for id, tables in replaced.items():
            self.live[id].blocks = list(tables)
        for id, tables in grown.items():
            self.live[id].blocks = [
                [*old, *new] for old, new in zip_longest(self.live[id].blocks, tables, fillvalue=())
            ]
