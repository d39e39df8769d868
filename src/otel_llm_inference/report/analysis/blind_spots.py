"""The findings that a recording could not have shown, and why."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_llm_inference.report.analysis.finding import ANY, NAMES, Finding
from otel_llm_inference.report.model.recorded import Recorded

_OF_STARTUP = {"failed-startup", "slow-startup", "compile-cache-miss", "failed-command", "incomplete-data"}
_ONLY_IN_SPANS = {"failed-startup", "slow-startup", "compile-cache-miss", "recompile", "recompile-limit"}


class BlindSpot(NamedTuple):
    """Findings that could not be seen for one reason. `any` is among them if the reason hides much."""

    names: set[str]
    why: str


def of(recorded: Recorded, findings: list[Finding]) -> Iterator[BlindSpot]:
    if not recorded.has_work:
        yield BlindSpot({*NAMES, ANY} - _OF_STARTUP, "no request or step was recorded")
    if not recorded.has_spans:
        yield BlindSpot({*_ONLY_IN_SPANS, ANY}, "it takes spans to tell, and there are none")
    if not recorded.census.is_all_traced:
        yield BlindSpot({"large-holder", "overload"}, "it takes every request's span to tell")
    if recorded.incidents.is_blind_to_stalls:
        yield BlindSpot({"stall"}, "OTEL_LLM_INFERENCE_STALL_SECONDS is 0")
    if not recorded.metered.has_miss_causes:
        yield BlindSpot({"prefix-cache"}, "it takes prefix caching, its analysis and the metrics to tell")
    if "compute_nans_in_logits" not in recorded.settings:
        yield BlindSpot({"corrupted-output"}, "it takes vLLM with VLLM_COMPUTE_NANS_IN_LOGITS=1 to tell")
    if recorded.metered.unseen_front_ends:
        yield BlindSpot({"slow-server", "preprocessing"}, "the API server was not seen")
    if any(each.name == "recompile" for each in findings):
        yield BlindSpot({"late-compile"}, "a function was compiled again, and no warm-up is marked")
