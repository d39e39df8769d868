"""The request that SGLang's server sends itself at start-up, which is no client's."""

from collections.abc import Sequence
from typing import Any

from otel_llm_inference.engines.sglang import config

_PROMPT, _PROMPT_IDS = "The capital city of France is", [10, 11, 12]
_MAX_TOKENS = 0, 1, 8  # for embeddings, decisions and text


class WarmupRequests:
    """Tells warm-up requests from those of clients, which can arrive first.

    Nothing marks them, so the front end and the scheduler each take the first that have their prompt and parameters.
    """

    def __init__(self, tokenizer: Any, replicas: int) -> None:
        serving = config.of("serving")
        self.expected: int = 0 if serving.skip_server_warmup else replicas * serving.tokenizer_worker_num
        self._prompt = list(tokenizer.encode(_PROMPT)) if tokenizer and self.expected else _PROMPT_IDS

    def take(self, prompt: Sequence[int] | None, sampling: Any, media: object) -> bool:
        """Return whether this request is one. A vision model's has an image, and a prompt from its chat template."""
        if not self.expected or sampling.top_k != 1 or sampling.max_new_tokens not in _MAX_TOKENS:
            return False
        is_warmup = media is not None or list(prompt or ()) == self._prompt
        self.expected -= is_warmup
        return is_warmup
