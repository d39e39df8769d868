"""What `--fail-on` fails on: the findings that it names, and whatever kept us from seeing them."""

from collections.abc import Iterator

from otel_llm_inference.report.analysis.finding import ANY, NAMES, Finding
from otel_llm_inference.report.model.recorded import Recorded

INCOMPLETE = "incomplete-data"
_OF_STARTUP = {"failed-startup", "slow-startup", "compile-cache-miss", "failed-command", INCOMPLETE}
_ONLY_IN_SPANS = {"failed-startup", "slow-startup", "compile-cache-miss", "recompile", "recompile-limit"}


def failures(recorded: Recorded, diagnosis: list[Finding], names: set[str], allows_incomplete: bool) -> list[str]:
    wanted = names if allows_incomplete or not names else names | {INCOMPLETE}
    found = [
        each.name
        for each in diagnosis
        if each.name in wanted
        or (ANY in names and each.severity != "note" and not (allows_incomplete and each.name == INCOMPLETE))
    ]
    if found or allows_incomplete:
        return found
    return [
        f"{', '.join(sorted(unseen))} ({why})" for unseen, why in _blind_spots(recorded, diagnosis, names) if unseen
    ]


def _blind_spots(recorded: Recorded, diagnosis: list[Finding], names: set[str]) -> Iterator[tuple[set[str], str]]:
    if not recorded.has_work:
        yield names & ({*NAMES, ANY} - _OF_STARTUP), "no request or step was recorded"
    if not recorded.has_spans:
        yield names & {*_ONLY_IN_SPANS, ANY}, "it takes spans to tell, and there are none"
    if not recorded.census.is_all_traced:
        yield names & {"large-holder"}, "it takes every request's span to tell"
    if "compute_nans_in_logits" not in recorded.settings:
        yield names & {"corrupted-output"}, "it takes VLLM_COMPUTE_NANS_IN_LOGITS=1 to tell"
    if recorded.metered.unseen_front_ends:
        yield names & {"slow-server", "preprocessing"}, "the API server was not seen"
    if any(each.name == "recompile" for each in diagnosis):
        yield names & {"late-compile"}, "a function was compiled again, and no warm-up is marked"
