"""An engine's cost model, read back from its span."""

from itertools import pairwise

from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.schema import attr
from otel_llm_inference.state.cost.curve import Curve


def of(found: Span) -> Curve | None:
    """None if the span was cut short, or is no curve."""
    known = found.attributes
    tokens, seconds = known.numbers(attr.COST_TOKENS), known.numbers(attr.COST_SECONDS)
    terms, prices, most = known.texts(attr.COST_TERMS), known.numbers(attr.COST_PRICES), known.numbers(attr.COST_MOST)
    if not tokens or len(tokens) != len(seconds) or not len(terms) == len(prices) == len(most) or found.is_cut:
        return None
    if any(a >= b for a, b in pairwise((0, *tokens))) or min(*seconds, *prices, 0) < 0:
        return None
    times, by_term = [each * 1e9 for each in seconds], {it: each * 1e9 for it, each in zip(terms, prices, strict=True)}
    return Curve(tokens, times, by_term, dict(zip(terms, most, strict=True)), known.number(attr.COST_ERROR) or 0)
