"""What a request adds to its steps besides its tokens: inputs for an encoder, and costly sampling options."""

from collections.abc import Iterable, Iterator
from typing import Any

from otel_llm_inference.journal.events import SamplingDescribed


def describe_sampling(engine: str, request: Any) -> SamplingDescribed | None:
    asked = request.sampling_params
    has_penalties = bool(
        asked.frequency_penalty
        or asked.presence_penalty
        or asked.repetition_penalty != 1
        or asked.logit_bias
        or request.custom_logit_processor
    )
    is_structured = bool(asked.json_schema or asked.regex or asked.ebnf or asked.structural_tag)
    if not (request.return_logprob or has_penalties or is_structured):
        return None
    logprobs = prompt_logprobs = None
    if request.return_logprob:
        logprobs = request.logprob.top_logprobs_num or len(request.logprob.token_ids_logprob or ())
        if 0 <= request.logprob_start_len < len(request.origin_input_ids) - 1:
            prompt_logprobs = logprobs
    return SamplingDescribed(engine, request.rid, logprobs, prompt_logprobs, has_penalties, is_structured)


def tokens_by_request(requests: Iterable[Any], encoded: Iterable[Any]) -> Iterator[tuple[str, list[int]]]:
    """How many tokens each of the encoded items becomes. One that several requests share counts for the first."""
    left = set(map(id, encoded))
    for request in requests:
        items = request.multimodal_inputs.mm_items if request.multimodal_inputs else ()
        if own := [each for each in items if id(each) in left]:
            left.difference_update(map(id, own))
            yield request.rid, [sum(last - first + 1 for first, last in each.offsets) for each in own]
