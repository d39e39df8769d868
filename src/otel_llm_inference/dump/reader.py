"""Reads a dump back, with every field of every step filled in. A dump may be a stranger's, cut short or damaged."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from otel_llm_inference.dump import format
from otel_llm_inference.dump.format import BadRecord, Record
from otel_llm_inference.dump.state import Request, State

_HEADER_BYTES = 1 << 20
_LINE_BYTES = 1 << 28
_MAX_EVENTS_HELD = 10_000


class DumpError(Exception):
    """The error for a dump that cannot be read."""


class Row(NamedTuple):
    """One request's part of a step's batch."""

    request: Request
    prefix_length: int
    input_length: int
    block_tables: list[list[int]]
    draft_tokens: list[int]

    @property
    def sequence_length(self) -> int:
        return self.prefix_length + self.input_length

    @property
    def token_ids(self) -> list[int | None]:
        drafts = [token if token >= 0 else None for token in self.draft_tokens[: self.input_length]]
        return self.request.tokens(self.prefix_length, self.sequence_length - len(drafts)) + drafts

    @property
    def phase(self) -> str:
        is_in_prompt = self.prefix_length < len(self.request.prompt or ())
        return "prefill" if is_in_prompt or self.input_length - len(self.draft_tokens) > 1 else "decode"


class Step(NamedTuple):
    """One scheduled step, with its whole batch."""

    number: int
    time: float
    role: str
    rows: list[Row]


class Forward(NamedTuple):
    """A step of an engine that shows tensors and no requests."""

    number: int
    time: float
    role: str
    phase: str
    tensors: dict[str, Any]


class Output(NamedTuple):
    """The tokens that one step gave each request."""

    number: int
    tokens: dict[str, list[int]]


class End(NamedTuple):
    """The end of a request."""

    request: str
    reason: str


class Failure(NamedTuple):
    """The error with which the engine failed."""

    step: int
    error: str
    message: str


class Gap(NamedTuple):
    """A place where records are missing."""

    description: str


Event = Request | Step | Forward | Output | End | Failure | Gap


@dataclass
class Dump:
    """The files of one engine's dump."""

    header: Record  # of the first file
    files: dict[int, Path]
    remarks: list[str] = field(default_factory=list)

    def events(self) -> Iterator[Event]:
        """A step is held back until its output: an engine may schedule it before its input tokens are sampled."""
        held: deque[Event] = deque()
        completed = -1
        for event in _Walk().through(self.files):
            held.append(event)
            completed = event.number if isinstance(event, Output) else completed
            must_release = isinstance(event, Gap) or len(held) > _MAX_EVENTS_HELD
            while held and (must_release or not isinstance(held[0], Step) or held[0].number <= completed):
                yield held.popleft()
        yield from held


def find(path: Path) -> Dump:
    """The newest dump in a folder, or a file together with the earlier files of its dump that lie beside it."""
    try:
        is_folder = path.is_dir()
        beside = sorted(file for file in (path if is_folder else path.parent).glob("*.jsonl") if file.is_file())
        headers, errors = ({} if is_folder else {path: _header(path)}), []
        for file in beside:
            try:
                headers[file] = _header(file)
            except (DumpError, OSError) as error:
                errors.append(str(error))
        if not headers:
            raise DumpError(errors[0] if errors else f"{path} holds no input dump: it has no .jsonl file")
        last = max(headers, key=lambda file: file.stat().st_mtime_ns) if is_folder else path
    except OSError as error:
        raise DumpError(f"{path} cannot be read: {error.strerror}") from error
    chosen = headers[last]
    files = {header["file"]: file for file, header in headers.items() if header["dump"] == chosen["dump"]}
    if not is_folder:
        files = {number: file for number, file in files.items() if number < chosen["file"]} | {chosen["file"]: path}
    dump = Dump(headers[files[min(files)]], dict(sorted(files.items())))
    if is_folder:
        dump.remarks += [f"Left out: {error}." for error in errors]
        if (count := len({header["dump"] for header in headers.values()})) > 1:
            dump.remarks.append(f"This is the newest of {count} dumps, {last.name}. Name a file to choose another.")
    return dump


def _lines(path: Path, max_bytes: int) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(max_bytes), b""), 1):
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                yield number, line


def _header(path: Path) -> Record:
    if not path.is_file():
        raise DumpError(f"{path} is not a file or a folder" if path.exists() else f"{path} does not exist")
    record, line = {}, next(_lines(path, _HEADER_BYTES), (0, b""))[1]
    with suppress(BadRecord):
        record = format.parse(line)
    if record.get("type") != "header" or record.get("format") != format.NAME or b"\0" in line:
        raise DumpError(f"{path} is not an input dump: its first line is not a dump's header in UTF-8 JSON")
    if type(record.get("version")) is int and record["version"] != format.VERSION:
        raise DumpError(
            f"{path} is a dump of version {record['version']!s:.40}, and this release reads version "
            f"{format.VERSION}. Use the release of otel-llm-inference that wrote it, or a later one"
        )
    try:
        return format.check(record)
    except BadRecord as error:
        raise DumpError(f"{path} is damaged: {error}") from error


class _Walk:
    """One pass through a dump's files, which turns records into events."""

    def __init__(self) -> None:
        self._state = State()
        self._last_requests: dict[str, list[str]] = {}

    def through(self, files: dict[int, Path]) -> Iterator[Event]:
        expected = min(files)
        for number, path in files.items():
            if number != expected:
                self._state = State()
                yield Gap(f"the file before {path.name} is missing")
            expected, self._last_requests = number + 1, {}
            try:
                yield from self._file(path)
            except OSError as error:  # a running engine may have rotated it away
                self._state = State()
                yield Gap(f"{path.name} cannot be read: {error.strerror}")

    def _file(self, path: Path) -> Iterator[Event]:
        """After a damaged line nothing can be trusted until the live requests are restated."""
        is_lost, lines = False, _lines(path, _LINE_BYTES)
        next(lines, None)
        for number, line in lines:
            try:
                record = format.check(format.parse(line))
                if record["type"] == "header":
                    raise BadRecord("another file begins here, and each file has to be kept apart")
                is_lost = is_lost and record["type"] != "gap"
                if not is_lost and (event := self._event(record)):
                    yield event
            except BadRecord as error:
                if not is_lost:
                    is_lost, self._state = True, State()
                    yield Gap(f"line {number} of {path.name} is damaged or cut short: {error}")

    def _event(self, record: Record) -> Event | None:
        kind = record["type"]
        if kind in ("step", "output"):
            if record.get("requests") is not None:
                self._last_requests[kind] = record["requests"]
            elif kind not in self._last_requests:
                raise BadRecord(f"the {kind} record names no requests")
            record["requests"] = self._last_requests[kind]
        is_known = kind == "request" and record.get("restated") and record["id"] in self._state.live
        self._state.apply(record)
        match kind:
            case "request" if not is_known:
                return self._state.live[record["id"]]
            case "step":
                live, drafts = self._state.live, record.get("draft_tokens") or {}
                columns = zip(record["requests"], record["prefix_lengths"], record["input_lengths"], strict=True)
                rows = [Row(live[id], past, new, live[id].blocks, drafts.get(id, [])) for id, past, new in columns]
                return Step(record["step"], record["time"], record["role"], rows)
            case "forward":
                return Forward(record["step"], record["time"], record["role"], record["phase"], record["tensors"])
            case "output":
                return Output(record["step"], dict(zip(record["requests"], record["tokens"], strict=True)))
            case "end":
                return End(record["id"], record["reason"])
            case "failure":
                return Failure(record["step"], record["error"], record["message"])
            case "gap":
                self._last_requests = {}
                return Gap(f"{record['records']} records were dropped ({record['cause'][:100]})")
        return None


def in_full(step: Step | Forward, header: Record) -> Record:
    """A step as one JSON object that needs no other."""
    common = {"time": step.time, "rank": header["rank"], "step": step.number, "role": step.role}
    if isinstance(step, Forward):
        return common | {"source": header["source"], "phase": step.phase, "tensors": step.tensors}
    rows = [
        {
            "request_id": row.request.id,
            "trace_id": row.request.trace_id,
            "phase": row.phase,
            "token_ids": row.token_ids,
            "positions": list(range(row.prefix_length, row.sequence_length)),
            "input_length": row.input_length,
            "prefix_length": row.prefix_length,
            "sequence_length": row.sequence_length,
            "block_tables": row.block_tables,
            "sampling": row.request.sampling,
            "extras": row.request.extras,
        }
        for row in step.rows
    ]
    phases = {row.phase for row in step.rows}
    return common | {"source": header["source"], "phase": "mixed" if len(phases) > 1 else phases.pop(), "rows": rows}
