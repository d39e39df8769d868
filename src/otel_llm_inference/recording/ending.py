"""What `run` prints once its command has ended: the report, and how the recording went."""

from collections.abc import Iterator

from rich.console import Console

from otel_llm_inference.otel_setup import sdk_setup
from otel_llm_inference.recording.environment import JOURNAL_DIR_VARIABLE
from otel_llm_inference.recording.folder import Recording
from otel_llm_inference.recording.run import Outcome
from otel_llm_inference.report.analysis import findings
from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.errors import CannotReport, NoEngineData
from otel_llm_inference.report.load import reading
from otel_llm_inference.report.output import page, terminal
from otel_llm_inference.report.wording import counted, size

_Section = tuple[str, list[str]]


def show(outcome: Outcome) -> None:
    console, recording = terminal.open_console(stderr=True), outcome.recording
    console.print(f"\notel-llm-inference: the command exited with code {outcome.exit_code}\n", style="dim")
    last = _report(console, outcome) if recording.size else [_no_data(outcome)]
    sections = [
        ("Refused", [f"{counted(count, 'export')} {reason}" for reason, count in outcome.refused.items()]),
        ("Cut short", list(_cut_short(outcome))),
        ("Recording", list(_describe(recording))),
    ]
    terminal.show_sections(console, [*sections, *last])


def _report(console: Console, outcome: Outcome) -> list[_Section]:
    """The report is read back from the files, so it is the one that `report` gives later."""
    folder = outcome.recording.folder
    try:
        found = reading.read([folder])
    except NoEngineData:
        return [("No data", ["telemetry arrived, but none from an engine", *_what_to_check(outcome)])]
    except CannotReport as error:
        return [("No report", [str(error)])]
    diagnosis = findings.diagnose(advisor := Advisor(found))
    try:
        page.write(folder / page.NAME, advisor, diagnosis)
        last = "Page", [str(folder / page.NAME)]
    except CannotReport as error:
        last = "No page", [str(error)]
    terminal.show(console, found, diagnosis)
    console.print()
    return [last]


def _no_data(outcome: Outcome) -> _Section:
    has_arrived = outcome.recording.unwritten or outcome.recording.over_cap
    return "No data", [] if has_arrived else ["no telemetry arrived", *_what_to_check(outcome)]


def _what_to_check(outcome: Outcome) -> Iterator[str]:
    if sdk_setup.is_disabled():
        yield "OTEL_SDK_DISABLED is true: unset it"
    elif outcome.absent:
        yield f"the engine found no room for its journal: set {JOURNAL_DIR_VARIABLE} to a folder that has some"
    elif not outcome.unfinished:
        yield "check that the command got as far as starting a supported engine,"
        yield "that its Python has otel-llm-inference installed,"
        yield "and that it keeps PYTHONPATH and OTEL_* (python -I, -E, sudo and containers do not);"
        yield "`otel-llm-inference doctor` checks the rest"


def _cut_short(outcome: Outcome) -> Iterator[str]:
    if outcome.was_interrupted:
        yield "the wait for the reporter was interrupted, so the last data is missing"
    elif outcome.unfinished:
        yield "the reporter had not finished: it has died, or an engine process is still running"
        yield from (f"journals are in {launch}" for launch in outcome.unfinished if launch.exists())


def _describe(recording: Recording) -> Iterator[str]:
    if recording.size:
        yield f"{recording.folder} ({size(recording.size)})"
    else:
        yield "nothing was written"
    if recording.over_cap:
        yield f"{counted(recording.over_cap, 'export')} left out to stay under --max-megabytes {recording.cap >> 20}"
        if not recording.unwritten:
            yield "the start and the newest data are kept, and the totals from metrics cover the whole run"
    for cause, count in recording.unwritten.items():
        yield f"{counted(count, 'export')} could not be written: {cause}"
