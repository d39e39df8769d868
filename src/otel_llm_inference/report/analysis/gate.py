"""What `--fail-on` fails on: the findings that it names, and whatever kept us from seeing them."""

from otel_llm_inference.report.analysis import blind_spots
from otel_llm_inference.report.analysis.finding import ANY, Finding
from otel_llm_inference.report.model.recorded import Recorded

INCOMPLETE = "incomplete-data"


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
    unseen = ((names & each.names, each.why) for each in blind_spots.of(recorded, diagnosis))
    return [f"{', '.join(sorted(named))} ({why})" for named, why in unseen if named]
