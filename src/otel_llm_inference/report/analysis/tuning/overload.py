"""Whether an engine keeps up with a load for longer than the recording lasted."""

from collections.abc import Iterable

from otel_llm_inference.report.analysis.tuning.outcome import TTFT, Outcome
from otel_llm_inference.report.analysis.tuning.predictor import Predictor
from otel_llm_inference.report.analysis.tuning.settings import Changes
from otel_llm_inference.report.wording import rate

MIN_OVERLOAD = 1.1  # times the capacity
MAX_UTILISATION = 0.8  # of a replica's capacity. Nearer to it, the queue's length swings widely
_BURST_SECONDS = 5
# TTFT p95, as a share of the time in which the requests arrived. The least overload leaves about a tenth.
_NO_BACKLOG, _CLEARED_BACKLOG, _SURE_BACKLOG = 0.02, 0.05, 0.5


def described(arriving: float, served: float) -> str:
    return f"{rate(arriving)} requests/s arrived, and this engine's predicted capacity is {rate(served)} requests/s."


def is_burst(requests: int, arriving: float) -> bool:
    return requests < arriving * _BURST_SECONDS


def _is_steady(predictor: Predictor) -> bool:
    """Whether requests come in a stream that goes on regardless."""
    source = predictor.source
    return not (
        source.is_offline or source.waits_for_answers or is_burst(len(predictor.requests), predictor.arrival_rate)
    )


def utilisation(predictor: Predictor, changes: Changes, load: float = 1, replicas: int = 1) -> float:
    """Arrivals as a share of the capacity. 0 if that is unknown, or the load is not steady."""
    each = _is_steady(predictor) and predictor.capacity(changes)
    return predictor.arrival_rate * load / (each * replicas) if each else 0


def _backlog(predictor: Predictor, outcome: Outcome, load: float) -> float:
    return outcome.percentile(TTFT, 95) * predictor.arrival_rate * load / len(predictor.requests)


def utilisation_after(predictor: Predictor, changes: Changes, outcome: Outcome, others: Iterable[Changes]) -> float:
    """A change's capacity may lie too far beyond the recorded steps to be known.

    If it then leaves a backlog, the first of the other changes whose capacity is known stands for it.
    """
    if (found := utilisation(predictor, changes)) or _backlog(predictor, outcome, 1) <= _CLEARED_BACKLOG:
        return found
    return next(filter(None, (utilisation(predictor, each) for each in others)), 0)


def falls_behind(predictor: Predictor, changes: Changes, outcome: Outcome, load: float, replicas: int) -> bool:
    """The capacity takes long to find, so the outcome decides where it plainly has a backlog or has none."""
    backlog = _backlog(predictor, outcome, load)
    if backlog < _NO_BACKLOG or not _is_steady(predictor):
        return False
    return (backlog > _SURE_BACKLOG and load <= 1) or utilisation(predictor, changes, load, replicas) > 1
