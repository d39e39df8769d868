"""Reads a recording's files. What cannot be read is skipped, and named."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from otel_llm_inference.report.errors import CannotReport, Fatal, NoEngineData
from otel_llm_inference.report.gc_pause import without_collections
from otel_llm_inference.report.load import files, lead_in, otlp, trace_stores
from otel_llm_inference.report.load.decoding import Decoder
from otel_llm_inference.report.load.documents import Documents, Skipped
from otel_llm_inference.report.load.selection import Chosen, Index, Stretch
from otel_llm_inference.report.load.stored import StretchReader
from otel_llm_inference.report.load.window import WHOLE, Window
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import moment

MAX_NAMED = 3  # faults of one file
MAX_IN_A_ROW = 1000
OUR_FORMATS = "otel-llm-inference."
_OUR_OPENING = re.compile(rf'\{{\s*"(?:traceEvents"|format": "{re.escape(OUR_FORMATS)})')


class _Faults(NamedTuple):
    """What could not be read in one file."""

    messages: list[str]  # the first few
    number: int
    is_telemetry: bool


@without_collections()
def read(paths: Sequence[Path], window: Window = WHOLE, has_details: bool = True) -> Recorded:
    recorded, documents, found = Recorded(has_details), Documents(otlp.from_line), files.find(paths)
    decoder, faults = Decoder(recorded), {}
    segments = [*filter(files.is_stored, found)]
    if window != WHOLE and not segments:
        raise CannotReport(f"{paths[0]}: only the history and .sqlite recordings can be read by time.")
    index = Index(segments)
    texts = [each for each in found if each not in segments and window == WHOLE]
    stretches = [*index.stretches(window)]
    if window.since:
        lead_in.offer(recorded, [(index, each) for each in stretches])
    for parts in _by_input([*stretches, *texts], paths):
        recorded.launches_by_input.append(set())
        for part in parts:
            if isinstance(part, Stretch):
                StretchReader(decoder, index, part).read()
                recorded.damage += _lost_start(part, window)
            else:
                faults[part] = _read_file(part, documents, decoder)
    recorded.damage += index.damage
    if recorded.first_time == sys.maxsize:
        if index.damage:
            raise CannotReport(index.damage[0].removesuffix(" That was skipped."))
        for each in sorted(faults.values(), key=lambda each: not each.is_telemetry):
            if each.messages:
                raise CannotReport(each.messages[0])
        names = ", ".join(map(str, paths))
        if window != WHOLE:
            raise NoEngineData(f"{names}: there is nothing here from those times.")
        raise NoEngineData(
            f"{names}: there is no span or metric from an engine here. `otel-llm-inference doctor` can say why."
        )
    for file, each in faults.items():
        if each.is_telemetry:
            recorded.damage += _describe_damage(file, each)
        elif each.messages:
            recorded.warnings.append(f"{each.messages[0]} The file was skipped.")
    recorded.damage += files.gaps(found)
    recorded.warnings += recorded.damage
    recorded.finish()
    return recorded


def choose(paths: Sequence[Path], window: Window) -> Chosen:
    """A window of the .sqlite files among these."""
    index = Index(filter(files.is_stored, files.find(paths)))
    if parts := [(index, each) for each in index.stretches(window)]:
        return Chosen(parts, [], [])
    nothing = "there is nothing here from those times" if index.paths else "there is no .sqlite recording here"
    raise CannotReport(index.damage[0] if index.damage else f"{paths[0]}: {nothing}.")


def _lost_start(stretch: Stretch, window: Window) -> Iterator[str]:
    """The baseline of a saved window has no spans, so one that has them is the first chunk that is left."""
    if (first := stretch.baseline) and first.has_spans and first.until > window.since:
        when = f"{moment(first.until):%Y-%m-%d %H:%M:%S} UTC"
        yield f"{first.path}: the files that came before this one are missing, so nothing before {when} was read."


def _by_input(parts: Iterable[Stretch | Path], paths: Sequence[Path]) -> Iterable[list[Stretch | Path]]:
    found: defaultdict[Path, list[Stretch | Path]] = defaultdict(list)
    for each in parts:
        file = each.places[0].path if isinstance(each, Stretch) else each
        found[file if file in paths else file.parent].append(each)
    return found.values()


def _describe_damage(file: Path, faults: _Faults) -> Iterator[str]:
    yield from (f"{message} That was skipped." for message in faults.messages)
    if more := faults.number - len(faults.messages):
        yield f"{file}: {more:,} more places were skipped."


def _read_file(file: Path, documents: Documents, decoder: Decoder) -> _Faults:
    messages: list[str] = []
    number, in_a_row, is_telemetry = 0, 0, files.is_segment(file)
    try:
        for line, document in documents.of(file):
            if _is_our_output(document):
                continue
            place = f"{file}, line {line}" if line else str(file)
            try:
                _add(document, decoder)
                in_a_row, is_telemetry = 0, is_telemetry or bool(document)
            except otlp.TooNew as error:
                raise Fatal(f"{place}: {error}.") from None
            except otlp.Malformed as error:
                number, in_a_row = number + 1, in_a_row + 1
                messages += [f"{place}: {error}."] if number <= MAX_NAMED else []
                is_telemetry |= _looks_like_telemetry(document)
                if in_a_row == MAX_IN_A_ROW:
                    message = f"{place}: after {in_a_row:,} faults in a row, the rest was not tried."
                    return _Faults([*messages, message], number + 1, is_telemetry)
    except Fatal:
        raise
    except CannotReport as error:  # what it holds is not known
        return _Faults([*messages, str(error)], number + 1, True)
    return _Faults(messages, number, is_telemetry)


def _is_our_output(document: object) -> bool:
    """That of --json or --perfetto, which may be saved in the recording's folder. A long one is not parsed."""
    if isinstance(document, Skipped):
        return bool(_OUR_OPENING.match(document.opening))
    return isinstance(document, dict) and (
        str(document.get("format")).startswith(OUR_FORMATS) or "traceEvents" in document
    )


def _add(document: object, decoder: Decoder) -> None:
    if isinstance(document, Skipped):
        raise otlp.Malformed(document.cause)
    for each in document if isinstance(document, list) else [document]:
        excerpt = trace_stores.as_otlp(each)
        decoder.recorded.is_excerpt |= excerpt is not None
        decoder.add(each if isinstance(each, otlp.Export) else otlp.from_json(excerpt or each))


def _looks_like_telemetry(document: object) -> bool:
    if isinstance(document, Skipped):
        return not document.opening or any(f'"{field}"' in document.opening for field in otlp.EXPORT_FIELDS)
    first = document[0] if isinstance(document, list) and document else document
    return isinstance(first, otlp.Export) or (isinstance(first, dict) and not otlp.EXPORT_FIELDS.isdisjoint(first))
