"""What a request adds to its steps besides its tokens: inputs for an encoder, and costly sampling options."""

from collections.abc import Iterator
from typing import Any

from otel_llm_inference.journal.events import InputsEncoded, SamplingDescribed

# Each option that can lengthen a step, with the value that it has in a request which does not use it.
_ROW_PROCESSORS: dict[str, object] = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
    "allowed_token_ids": None,
    "_bad_words_token_ids": None,
}
_GRAMMARS = "structured_outputs", "guided_decoding"  # the second is its older name
_PLAIN = _ROW_PROCESSORS | dict.fromkeys(("logprobs", "logprob_token_ids", "prompt_logprobs", *_GRAMMARS))


def plain_options(sampling: Any) -> dict[str, object]:
    """Those that this release has. The extension hands a request to Python if one of them differs."""
    return {name: value for name, value in _PLAIN.items() if hasattr(sampling, name)}


def describe_sampling(engine: str, scheduler: Any, request: Any, plain: dict[str, object]) -> SamplingDescribed | None:
    sampling = request.sampling_params
    used = {name: value for name in plain if (value := getattr(sampling, name)) not in (plain[name], [], {})}
    if not used:
        return None

    def count(name: str) -> int | None:
        return scheduler.vllm_config.model_config.get_vocab_size() if used.get(name) == -1 else used.get(name)

    logprobs = count("logprobs") if "logprobs" in used else len(used.get("logprob_token_ids", ())) or None
    has_penalties, is_structured = not used.keys().isdisjoint(_ROW_PROCESSORS), not used.keys().isdisjoint(_GRAMMARS)
    return SamplingDescribed(
        engine, request.request_id, logprobs, count("prompt_logprobs"), has_penalties, is_structured
    )


def _is_embedded_already(request: Any, at: int) -> bool:
    """A client may send embeddings in place of an image. They are scheduled alike, and the encoder passes them on."""
    data = request.mm_features[at].data if hasattr(request, "mm_features") else None
    return any(name.endswith("_embeds") for name in data or ())


def encoder_tokens(request: Any, at: int) -> int:
    count = getattr(request, "get_num_encoder_embeds", None) or request.get_num_encoder_tokens
    return int(count(at))


def _encoded(scheduler: Any, output: Any) -> Iterator[tuple[str, list[int]]]:
    """The scheduler has left out the inputs whose encodings are cached, or come from another node."""
    for id, inputs in output.scheduled_encoder_inputs.items():
        request = scheduler.requests[id]
        if tokens := [encoder_tokens(request, at) for at in inputs if not _is_embedded_already(request, at)]:
            yield id, tokens


def describe_inputs(engine: str, step: int, scheduler: Any, output: Any) -> InputsEncoded | None:
    return InputsEncoded(engine, step, tokens) if (tokens := dict(_encoded(scheduler, output))) else None
