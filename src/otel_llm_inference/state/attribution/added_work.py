"""What prefills, encoder inputs and sampling options added to a step, by the cost model. These are estimates."""

from collections.abc import Mapping

from otel_llm_inference.state.cost.curve import Curve, terms_of
from otel_llm_inference.state.cost.model import CostModel
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import LOGPROBS, Workload, option_of

PREFILL, ENCODER = "prefill", "encoder"
MIN_OPTIONS_SHARE = 0.05  # of a step, below which the model cannot tell options from noise


def by_chunks(step: Step, cost: CostModel, added: float) -> dict[str, dict[str, float]]:
    """Share what prefills added among their requests, and each one's part among its kinds of work."""
    curve, whole = cost.curve, step.workload
    weights = {id: {PREFILL: float(tokens)} for id, tokens in step.scheduled.prefills.items()}
    if curve is not None and whole.prefill_tokens and (len(weights) > 1 or whole.extras):
        for_tokens = curve.time_of_tokens(whole.padded_tokens) - curve.time_of_tokens(whole.decode_tokens)
        token = max(for_tokens / whole.prefill_tokens, 1)
        for id, chunk in step.chunks.items():
            weights[id][PREFILL] = token * chunk.prefill_tokens + chunk.pairs * curve.prices.get("pairs", 0)
        _add_extras(step, curve, weights, added)
    scale = added / (sum(amount for each in weights.values() for amount in each.values()) or 1)
    return {id: {kind: amount * scale for kind, amount in each.items()} for id, each in weights.items()}


def _add_extras(step: Step, curve: Curve, weights: Mapping[str, dict[str, float]], added: float) -> None:
    """Work that the model has no price for yet is taken to have cost whatever the rest does not explain."""
    unpriced = []
    for id, chunk in step.chunks.items():
        for name, amount in chunk.extras:
            kind = LOGPROBS if name == "prompt_logprobs" else ENCODER
            weights[id][kind] = weights[id].get(kind, 0) + amount * curve.prices.get(name, 0)
            if name not in curve.prices and name in ("prompt_logprobs", "encoder_tokens"):
                unpriced.append((id, kind, amount))
    left = max(0, added - sum(amount for each in weights.values() for amount in each.values()))
    for id, kind, amount in unpriced:
        weights[id][kind] += left * amount / sum(each for *_, each in unpriced)


def by_options(step: Step, cost: CostModel, decoding: float) -> dict[str, float]:
    """What each sampling option added to `decoding`, the step's time without prefills.

    An option that the whole batch asks for delays nobody else.
    """
    users = {option: len(ids) for option, ids in step.option_users.items() if len(ids) < len(step.requests)}
    work = step.workload.without_prefills() if step.workload.prefill_tokens else step.workload
    if not users or (plain := cost.expect(work.without_options(users))) is None:
        return {}
    if (expected := cost.expect(work)) is not None and expected.is_close:
        decoding = min(decoding, expected.usual * (1 + MIN_OPTIONS_SHARE / 2))
    added = decoding - (plain.usual if plain.is_close else plain.upper)
    if added < max(MIN_OPTIONS_SHARE, 4 * cost.noise) * plain.usual:
        return {}
    weights = _prices(work, cost.curve, users)
    return {option: added * weight / sum(weights.values()) for option, weight in weights.items() if weight}


def _prices(work: Workload, curve: Curve | None, users: Mapping[str, int]) -> Mapping[str, float]:
    """Options that the model has no price for yet are the ones that explain a longer step."""
    if curve is None or len(users) == 1:
        return users
    if unpriced := {option: rows for option, rows in users.items() if option not in curve.prices}:
        return unpriced
    terms = terms_of(work).items()
    return {it: curve.price({name: amount for name, amount in terms if option_of(name) == it}) for it in users}
